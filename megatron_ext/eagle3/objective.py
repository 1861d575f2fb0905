"""EAGLE-3's loss."""

from megatron_ext.drafting.chain_objective import ChainObjective
from megatron_ext.drafting.chain_plan import ChainBatch
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.spec import as_in_loss
from megatron_ext.eagle3.cost import Flops
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.ttt import Unroll
from megatron_ext.target.embedding_and_head import EmbeddingAndHead


class Eagle3Objective(ChainObjective):
    """The training-time test, on the auxiliary hidden states."""

    draft: Eagle3Draft

    def __init__(self, draft: Eagle3Draft, frozen: EmbeddingAndHead, config: DraftConfig) -> None:
        has_teacher = config.token_loss != "hard_cross_entropy"
        flops = Flops.of(as_in_loss(draft.spec, config), config.freeze_head, has_teacher)
        super().__init__(draft, frozen, config, flops)
        draft.lm_head.requires_grad_(not config.freeze_head)

    def unroll(self, batch: ChainBatch) -> Unroll:
        states, depth = batch.target_states, self.settings.guesses
        return Unroll(self.draft, self.embedding, batch, states.aux_hidden_states, depth, self.kernels)
