"""One step of a Qwen3.5 MTP head, by us and by speculators, with the cross entropy of the next token.

For one step ahead the two are the same function. In a chain, speculators' step k attends to the step-k rows of earlier
tokens, where an engine and we attend to their first-step rows. So the gradients then differ, for like products.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.peers import Peer
from megatron_ext.gpu_report.cases import Case, Conversation
from megatron_ext.gpu_report.contestants import DEPTH_DECAY, Ours

_OUR_NAMES = {
    "token_layernorm.weight": "pre_fc_norm_embedding.weight",
    "hidden_layernorm.weight": "pre_fc_norm_hidden.weight",
    "input_proj.weight": "fc.weight",
    "final_layernorm.weight": "norm.weight",
}


class OurMtp(Ours):
    """Our step, with no chain ended early."""

    def _objective(self, frozen: Any, weights: dict[str, Tensor], **settings: Any) -> Any:
        from megatron_ext.drafting.config import DraftConfig
        from megatron_ext.mtp.objective import MtpObjective
        from megatron_ext.mtp.spec import MtpSpec
        from megatron_ext.mtp.tensors import from_tensors
        from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

        # Copies, as the peer makes. The case's own are mapped files, whose pages would count as the first step's.
        frozen = EmbeddingAndHead(frozen.embedding.clone(), Head(frozen.head.weight.clone()))
        draft = from_tensors(MtpSpec(**self.case.spec), weights, "the case").to(self.case.dtype)
        return MtpObjective(
            draft, frozen, DraftConfig(**settings, chain_top_k=None, loss="hard_cross_entropy", depth_decay=DEPTH_DECAY)
        )


class Speculators(Peer):
    """speculators 0.9."""

    batchings = ("one by one",)

    def __init__(self, case: Case, depth: int) -> None:
        from speculators.config import SpeculatorsConfig, VerifierConfig
        from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
        from speculators.proposals.greedy import GreedyTokenProposalConfig
        from transformers import AutoConfig

        super().__init__(case, depth)
        chain = SpeculatorsConfig(
            algorithm="mtp",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=depth)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        )
        layer = AutoConfig.for_model(**case.config)
        if hasattr(layer, "num_experts"):  # Left unset, it is a loop that makes a whole gradient for each expert.
            layer._experts_implementation = "grouped_mm"
        self.module = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=layer, speculators_config=chain))
        del self.module.verifier_lm_head
        for weight in self.module.to(case.device).parameters():
            weight.data = weight.data.to(case.dtype)
        self.module.embed_tokens.requires_grad_(False).weight.data.copy_(case.embedding)
        self.module.lm_head.requires_grad_(False).weight.data.copy_(case.head)
        for name, weight in self.named().items():
            weight.data.copy_(self._exported("mtp." + name.replace("layer.", "layers.0.", 1)))

    def _exported(self, name: str) -> Tensor:
        """The export stores each expert separately."""
        weights, (experts, _, kind) = self.case.weights, name.rpartition(".")
        if name in weights:
            return weights[name]
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        numbers = range(self.case.config["num_experts"])
        return torch.stack([torch.cat([weights[f"{experts}.{n}.{part}.weight"] for part in parts]) for n in numbers])

    def named(self) -> dict[str, Tensor]:
        weights = self.module.mtp_layers[0].named_parameters()
        return {_OUR_NAMES.get(name, f"layer.{name}"): weight for name, weight in weights}

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        return ["sdpa"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        """speculators leaves out a row's last anchors, and its mask marks the predicted token."""
        (one,) = conversations
        tokens = F.pad(torch.cat([one.tokens, one.top[-1:]]), (0, self.depth - 1))
        columns = {"input_ids": tokens, "hidden_states": one.final, "loss_mask": F.pad(one.mask, (1, self.depth - 1))}
        return {name: self.case.placed(column[None]) for name, column in columns.items()}

    def loss(self, batch: Any) -> Tensor:
        return self.module(**batch, step_weights=self._shares())[1]


MTP_PEERS = {"speculators": Speculators}
