"""A block drafter's step, by us and by each peer. The loss is DeepSpec's, or else speculators' default, KL.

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
from megatron_ext.gpu_report.contestants import Contestant, Ours

ANCHORS, DECAY = 512, 4.0
WITH_KL = "trained_with_kl"
"""The key with which a case's config asks for speculators' default loss."""
RECIPE = {"lr": 4e-3, "muon_momentum": 0.95, "muon_steps": 5, "beta2": 0.999, "weight_decay": 0.0, "clip_grad": 1.0}
"""speculators' optimizer settings under our names, but for a rate that suits a short run, and no weight decay."""


class OurDSpark(Ours):
    """Our step."""

    def _objective(self, frozen: Any, weights: dict[str, Tensor], **settings: Any) -> Any:
        from megatron_ext.block.model import BlockDraft
        from megatron_ext.block.objective import BlockObjective
        from megatron_ext.block.spec import BlockSpec
        from megatron_ext.drafting.config import DraftConfig

        draft = BlockDraft.from_weights(BlockSpec(**self.case.spec), self.case.vocabulary, weights)
        loss = "cross_entropy" if WITH_KL in self.case.config else "dspark"
        return BlockObjective(
            draft, frozen, DraftConfig(**settings, chain_top_k=None, loss=loss, depth_decay=math.exp(-1 / DECAY))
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
            head.requires_grad_(False).weight.data.copy_(self._teacher())
        self.draft.lm_head.requires_grad_("lm_head.weight" in self.case.weights)
        self._load(self.draft.embed_tokens)
        self.draft.lm_head.requires_grad_(False)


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
        from speculators import SpeculatorModel
        from speculators.losses import resolve_loss_config

        super().__init__(case, depth)
        kernels = "fused" if case.device == "cuda" else "eager"
        losses = resolve_loss_config('{"ce": 0.1, "tv": 1.8}', kernels)
        self._losses = {"loss_config": losses, "tv_loss_fn": losses["tv"][0]}
        if WITH_KL in case.config:  # Our cross entropy is KL plus the target's entropy, which has no gradient.
            self._losses["loss_config"] = resolve_loss_config("kl_div", kernels) | {"entropy": (_entropy, 1.0)}
        kind = SpeculatorModel.registry["dspark" if case.spec["markov_rank"] else "dflash2"]
        sizes = {
            key: size for key, size in case.spec.items() if size and key.startswith(("markov", "conv", "selector"))
        }
        config = kind.config_class(
            transformer_layer_config=self._layers(),
            draft_vocab_size=len(case.vocabulary),
            aux_hidden_state_layer_ids=case.spec["taps"],
            block_size=case.config["block_size"],
            mask_token_id=case.spec["mask_token_id"],
            **sizes,
        )
        self.module = self.draft = kind(config)
        self.draft.verifier_norm = nn.Identity()  # The features are already normed.
        self._load_all(self.draft.lm_head, self.draft.verifier_lm_head)

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        return ["simple_flex_attention" if device == "cuda" else "sdpa"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        """speculators takes no anchor among a row's last tokens. Its mask marks the positions of the counted slots."""
        (one,) = conversations
        anchors, slots = one.mask & F.pad(one.mask[1:], (0, 1)), self.case.config["block_size"]
        mask = anchors if self.case.spec["anchor_predicts"] else one.mask
        columns = one.aux_hidden_states, one.tokens, mask, one.final, torch.zeros_like(one.tokens)
        inputs = [self._aligned(F.pad(part, (0, 0) * (part.ndim - 1) + (0, slots))[None]) for part in columns]
        counted = torch.tensor([int(anchors.sum()) - slot for slot in range(self.depth)]).clamp(min=0)
        # It divides by the number of predictions, and DeepSpec by the sum of their weights.
        factor = float(counted.sum() / (counted * (-torch.arange(self.depth) / DECAY).exp()).sum())
        return inputs, min(int(mask.sum()), ANCHORS), factor

    def loss(self, batch: Any) -> Tensor:
        inputs, anchors, factor = batch
        return self.draft(*inputs, **self._losses, gamma=DECAY, max_anchors=anchors)[1] * factor


def _entropy(_: Tensor, target_logits: Tensor) -> Tensor:
    return torch.special.entr(target_logits.float().softmax(-1)).sum(-1)


def losses_in_training(contestant: Contestant, conversations: Sequence[Conversation]) -> list[float]:
    """Takes a step on each conversation, with torch's Muon and AdamW as speculators sets them up."""
    weights = {name: weight for name, weight in contestant.named().items() if name != "lm_head.weight"}
    matrices = [name for name, weight in weights.items() if weight.ndim == 2 and "_head" not in name]
    shared: dict[str, Any] = {"lr": RECIPE["lr"], "weight_decay": RECIPE["weight_decay"]}
    muon: dict[str, Any] = {"momentum": RECIPE["muon_momentum"], "ns_steps": RECIPE["muon_steps"]}
    optimizers = [
        torch.optim.Muon([weights[name] for name in matrices], adjust_lr_fn="match_rms_adamw", **shared, **muon),
        torch.optim.AdamW(
            [w for name, w in weights.items() if name not in matrices], betas=(0.9, RECIPE["beta2"]), **shared
        ),
    ]
    losses = []
    for conversation in conversations:
        contestant.module.zero_grad()
        loss = contestant.loss(contestant.prepare([conversation]))
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(weights.values(), RECIPE["clip_grad"])
        for optimizer in optimizers:
            optimizer.step()
    return losses


DSPARK_PEERS = {"nemo-automodel": Automodel, "speculators": Speculators}
