"""One DSpark step, by us and by each peer, with DeepSpec's loss.

A conversation with at most 512 possible anchors has them all, on every side, so the gradients should agree. A peer is
told the very number, which spares it its padding.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.peers import Peer
from megatron_ext.gpu_report.cases import Case, Conversation
from megatron_ext.gpu_report.contestants import Ours

ANCHORS, DECAY = 512, 4.0


class OurDSpark(Ours):
    """Our step."""

    def _objective(self, frozen: Any, weights: dict[str, Tensor], **settings: Any) -> Any:
        from megatron_ext.block.model import BlockDraft
        from megatron_ext.block.objective import BlockObjective
        from megatron_ext.block.spec import BlockSpec
        from megatron_ext.drafting.config import DraftConfig

        draft = BlockDraft.from_weights(BlockSpec(**self.case.spec), self.case.vocabulary, weights)
        return BlockObjective(
            draft, frozen, DraftConfig(**settings, chain_top_k=None, loss="dspark", depth_decay=math.exp(-1 / DECAY))
        )


class _DSparkPeer(Peer):
    batchings = ("one by one",)

    def named(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.draft.named_parameters() if weight.requires_grad}

    def _layers(self) -> Any:
        from transformers import Qwen3Config

        return Qwen3Config(**self.case.config, num_anchors=ANCHORS, attn_implementation=self.kernels)

    def _load_all(self, *heads: nn.Linear) -> None:
        for head in heads:
            head.requires_grad_(False).weight.data.copy_(self.case.head)
        self._load(self.draft.embed_tokens)


class Automodel(_DSparkPeer):
    """NeMo Automodel 0.7."""

    def __init__(self, case: Case, depth: int) -> None:
        from nemo_automodel.components.speculative.dspark.draft_qwen3 import Qwen3DSparkModel

        super().__init__(case, depth)
        self.module = self.draft = Qwen3DSparkModel(self._layers())
        self._load_all(self.draft.lm_head)

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        return ["flex_attention" if device == "cuda" else "sdpa"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        (one,) = conversations
        inputs = [
            self.case.placed(tensor[None])
            for tensor in (one.tokens, one.aux_hidden_states, one.mask.float(), one.final)
        ]
        return inputs, min(int((one.mask[:-1] & one.mask[1:]).sum()), ANCHORS)

    def loss(self, batch: Any) -> Tensor:
        from nemo_automodel.components.speculative.dspark.loss import compute_dspark_loss

        inputs, self.draft.num_anchors = batch
        shares = {"ce_loss_alpha": 0.1, "l1_loss_alpha": 0.9, "confidence_head_alpha": 1.0}
        return compute_dspark_loss(outputs=self.draft(*inputs), loss_decay_gamma=DECAY, **shares)


class Speculators(_DSparkPeer):
    """speculators 0.9."""

    def __init__(self, case: Case, depth: int) -> None:
        from speculators.losses import resolve_loss_config
        from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig

        super().__init__(case, depth)
        losses = resolve_loss_config('{"ce": 0.1, "tv": 1.8}', "fused" if case.device == "cuda" else "eager")
        self._losses = {"loss_config": losses, "tv_loss_fn": losses["tv"][0]}
        config = DSparkSpeculatorConfig(
            transformer_layer_config=self._layers(),
            draft_vocab_size=len(case.vocabulary),
            aux_hidden_state_layer_ids=case.spec["taps"],
            **{key: case.config[key] for key in ("block_size", "mask_token_id", "markov_rank")},
        )
        self.module = self.draft = DSparkDraftModel(config)
        self.draft.verifier_norm = nn.Identity()  # The features are already normed.
        self._load_all(self.draft.lm_head, self.draft.verifier_lm_head)

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        return ["simple_flex_attention" if device == "cuda" else "sdpa"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        """speculators takes no anchor among a row's last tokens, and its mask marks the token before a prediction."""
        (one,) = conversations
        mask = one.mask & F.pad(one.mask[1:], (0, 1))
        columns = one.aux_hidden_states, one.tokens, mask, one.final, torch.zeros_like(one.tokens)
        inputs = [self._aligned(F.pad(part, (0, 0) * (part.ndim - 1) + (0, self.depth))[None]) for part in columns]
        counted = torch.tensor([int(mask.sum()) - slot for slot in range(self.depth)]).clamp(min=0)
        # It divides by the number of predictions, and DeepSpec by the sum of their weights.
        factor = float(counted.sum() / (counted * (-torch.arange(self.depth) / DECAY).exp()).sum())
        return inputs, min(int(mask.sum()), ANCHORS), factor

    def loss(self, batch: Any) -> Tensor:
        inputs, anchors, factor = batch
        return self.draft(*inputs, **self._losses, gamma=DECAY, max_anchors=anchors)[1] * factor


DSPARK_PEERS = {"nemo-automodel": Automodel, "speculators": Speculators}
