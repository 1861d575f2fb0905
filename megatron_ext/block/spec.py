"""A block drafter's shape, and how it follows from the target's."""

import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.spec import DecoderSpec, require_fits, shape_like, spread_taps
from megatron_ext.errors import require
from megatron_ext.target.files import TargetFiles

logger = logging.getLogger(__name__)

_LAYERS = 5
_CONV_KERNEL_SIZE, _CONV_GROUP_SIZE, _CANDIDATES = 2, 16, 16
"""These are the sizes that DFlash 2's authors publish with."""


@dataclass(frozen=True)
class BlockSpec(DecoderSpec):
    """The shape of a DFlash, DFlash 2 or DSpark draft."""

    depth: int = 7
    """The number of draft tokens that the draft was trained to propose."""
    mask_token_id: int | None = None
    """The mask token. If neither the user nor the tokenizer names one, it is None until the corpus is known."""
    anchor_predicts: bool = False
    """True if each slot predicts the token after its position, as in DSpark, and not the token at it."""
    markov_rank: int = 0
    confidence_inputs: int = 0
    """The confidence head's input width: a slot's state, and then its Markov embedding. 0 means no such head."""
    own_head: bool = False
    """True if the draft has its own head. Otherwise it uses the target's."""
    full_layers: list[int] = field(default_factory=list)
    """The layers that have no window, even if the others do."""
    causal_layers: list[int] = field(default_factory=list)
    """The layers in which a slot doesn't see the later slots."""
    conv_kernel_size: int = 0
    """The number of slots that each of DFlash 2's convolutions reads. 0 means no convolutions."""
    conv_group_size: int = 0
    selector_rank: int = 0
    """The rank of DFlash 2's selector. 0 means no selector."""
    selector_top_k: int = 0

    @property
    def slots(self) -> int:
        return self.slots_for(self.depth)

    def slots_for(self, count: int) -> int:
        return count + (not self.anchor_predicts)

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.window


def spec_for(target: TargetFiles, draft: DraftConfig, dspark: bool) -> BlockSpec:
    """Returns a new draft's spec. The engines build a draft from Qwen3 layers, whatever the target's family."""
    shape, rank = shape_like(target, draft), draft.block.markov_rank if dspark else 0
    spec = BlockSpec(
        **shape,
        taps=list(draft.taps or spread_taps(target.layer_count)),
        layers=draft.layers or _LAYERS,
        depth=draft.guesses,
        mask_token_id=_named_mask_token(target, draft.block.mask_token_id),
        anchor_predicts=dspark,
        markov_rank=rank,
        confidence_inputs=shape["hidden_size"] + rank if dspark else 0,
        own_head=shape["vocab_size"] < shape["target_vocab_size"] or not draft.freeze_head,
    )
    require_fits(spec, target)
    return spec


def as_dflash2(spec: BlockSpec, rank: int) -> BlockSpec:
    """Returns a DFlash spec with DFlash 2's convolutions and selector added."""
    return replace(
        spec,
        conv_kernel_size=_CONV_KERNEL_SIZE,
        conv_group_size=math.gcd(_CONV_GROUP_SIZE, spec.hidden_size),
        selector_rank=rank,
        selector_top_k=min(_CANDIDATES, spec.vocab_size),
    )


def _named_mask_token(target: TargetFiles, asked: int | None) -> int | None:
    rows, tokenizer = target.config.vocab_size, target.tokenizer
    if asked is not None:
        require(asked < rows, f"draft.block.mask_token_id={asked} must be below the vocabulary size, {rows:,}.")
        return asked
    own = tokenizer.get_added_vocab().get("<|MASK|>", tokenizer.mask_token_id)
    return own if own is not None and own < rows else None


def unused_token(uses: np.ndarray, embedding: Tensor) -> int:
    """Returns the last of the least used tokens, to serve as the mask token.

    Rows near zero are skipped. A padding row may be all zeros, and slots that start from zeros can't be told apart.
    """
    sizes = embedding.norm(dim=1).float().cpu().numpy()
    usable = np.flatnonzero(sizes >= 0.1 * np.median(sizes))[::-1]
    token = int(usable[uses[usable].argmin()])
    logger.info("The mask token is %d, which the data has %d times (draft.block.mask_token_id).", token, uses[token])
    return token
