"""Settings for the draft's shape, its first weights and its loss."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from megatron_ext.errors import require, require_at_least, require_at_most, require_choice, require_positive
from megatron_ext.sections import Section

LONGEST_CHAIN, _MOST_LAYERS, _HIGHEST_RANK, _MOST_GROWTH = 1024, 128, 16_384, 10**6
USUAL_DEPTH = 7
_PREFIX_WEIGHTED = {"dpace": "hard_cross_entropy", "dpal": "cross_entropy"}
"""The losses that weight each draft token by its prefixes, each with the loss of one token."""


@dataclass
class BlockConfig:
    """The `draft.block` keys, which are the block drafters'."""

    anchors: int = 512
    mask_token_id: int | None = None
    markov_rank: int = 256

    def __post_init__(self) -> None:
        require_positive("draft.block", self, "anchors", "markov_rank")
        require_at_least(0, "draft.block", self, "mask_token_id")
        require_at_most(_HIGHEST_RANK, "draft.block", self, "markov_rank")


@dataclass
class DraftConfig(Section):
    """The `draft` keys, with EAGLE-3's defaults. `methods.DEFAULTS` says where the other methods differ."""

    method: str = "eagle3"
    path: str | None = None
    vocab_size: int | None = 32_000
    loss_vocab_size: int | None = None
    taps: Any = None
    growth: float | None = None
    layers: int | None = None
    window: int | None = None
    intermediate_size: int | None = None
    fc_norm: bool = True
    norm_output: bool = True
    head_init: str = "target"
    freeze_head: bool = False
    attention_init: str = "copying"
    depth: int | None = None
    depth_decay: float = 0.8
    chain_top_k: int | None = 1
    loss: str = "cross_entropy"
    anchor_fraction: float = 1.0
    chunk_rows: int = 16_384
    kernels: str = "auto"
    block: BlockConfig = field(default_factory=BlockConfig)

    def __post_init__(self) -> None:
        self.block.__post_init__()
        if self.taps == "auto":
            self.taps = None
        sizes = ("vocab_size", "layers", "window", "intermediate_size", "depth", "chain_top_k", "chunk_rows")
        require_positive("draft", self, *sizes, "loss_vocab_size", "depth_decay", "growth")
        require_at_most(_MOST_GROWTH, "draft", self, "growth")
        require_at_most(LONGEST_CHAIN, "draft", self, "depth")
        require_at_most(_MOST_LAYERS, "draft", self, "layers")
        require(0 < self.anchor_fraction <= 1, f"draft.anchor_fraction={self.anchor_fraction} must be in (0, 1].")
        require_choice("draft.head_init", self.head_init, ["target", "random"])
        require_choice("draft.attention_init", self.attention_init, ["random", "copying"])
        require_choice("draft.kernels", self.kernels, ["auto", "triton", "torch"])
        losses = ["cross_entropy", "hard_cross_entropy", "lk_alpha", "lk_lambda", "dspark", *_PREFIX_WEIGHTED]
        require_choice("draft.loss", self.loss, losses)
        require(
            not (self.freeze_head and self.head_init == "random"),
            "draft.freeze_head=true would keep a random head. Set draft.head_init=target.",
        )
        require(
            self.loss_vocab_size is None or self.freeze_head,
            "draft.loss_vocab_size would train some of the head's rows and leave the rest behind. "
            "Set draft.freeze_head=true.",
        )
        # SGLang counts layer outputs, so it has no number for tap 0. Both engines collect taps in layer order.
        require(
            self.taps is None or _rising_from_one(self.taps),
            f"draft.taps={self.taps} must be auto, or rising layer numbers from 1 up, such as [2,16,29].",
        )

    @property
    def guesses(self) -> int:
        """The number of draft tokens to train on: `depth`, or the usual number until that is resolved."""
        return self.depth or USUAL_DEPTH

    @property
    def weighs_prefixes(self) -> bool:
        """True if the loss has D-PACE's or D-PAL's weights, which need a whole chain before any gradient."""
        return self.loss in _PREFIX_WEIGHTED

    @property
    def token_loss(self) -> str:
        """The loss of one draft token, before any weight."""
        return _PREFIX_WEIGHTED.get(self.loss, self.loss)


def _rising_from_one(taps: object) -> bool:
    if not taps or not isinstance(taps, list):
        return False
    return all(type(tap) is int for tap in taps) and all(a < b for a, b in pairwise([0, *taps]))
