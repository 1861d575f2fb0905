"""An MTP head's loss."""

from megatron_ext.drafting.chain_objective import ChainObjective
from megatron_ext.drafting.chain_plan import ChainBatch
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.mtp.cost import Flops
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.ttt import Unroll
from megatron_ext.target.embedding_and_head import EmbeddingAndHead


class MtpObjective(ChainObjective):
    """The training-time test, on the target's final states and through its head."""

    draft: MtpDraft

    def __init__(self, draft: MtpDraft, frozen: EmbeddingAndHead, config: DraftConfig) -> None:
        super().__init__(draft, frozen, config, Flops.of(draft, config))

    def unroll(self, batch: ChainBatch) -> Unroll:
        states, depth = batch.target_states, self.settings.guesses
        return Unroll(self.draft, self.embedding, batch, states.aux_hidden_states, states.final, depth, self.kernels)
