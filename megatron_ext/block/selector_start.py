"""Initialises the two parts that DFlash 2 adds to DFlash, so that it starts out as a fitted DSpark does.

DSpark's first draft token comes from the anchor's own slot, and DFlash's from the mask after it. A convolution can
close that gap, by moving every input of the first attention one slot on. The selector equals DSpark's Markov head if
its projection gives ones for every state.
"""

import torch
from torch import Tensor

from megatron_ext.block.model import BlockDraft
from megatron_ext.drafting.fitting import LeastSquares, Transitions
from megatron_ext.kernels.paths import TORCH

_LEFT_IN_PLACE = 0.1
"""The share of its own input that a slot keeps. With none, the anchor's slot would have no key to norm."""
_LEFT_RANDOM = 0.1
_TOKENS, _ANCHOR_STRIDE, _DEPTH = 512, 2, 2
"""The projection is fitted on the draft's states in short blocks, over pieces of the sample of this many tokens."""


@torch.no_grad()
def fit_selector_start(draft: BlockDraft, embedding: Tensor, sample: Transitions) -> None:
    """Finishes `start.fit_start`. The selector's codebooks are left to `markov.fit_bigrams`."""
    assert draft.candidate_selector is not None
    on_input = draft.get_parameter("layers.0.attention_conv.base_kernel")[0]
    on_input[0], on_input[1] = _LEFT_IN_PLACE, 1.0

    part, fit = next(sample.chunks()), LeastSquares(draft.spec.hidden_size, 1, embedding.device)
    contexts = draft.fuse(part.aux_hidden_states, TORCH).split(_TOKENS)
    for tokens, context in zip(part.tokens.split(_TOKENS), contexts, strict=True):
        anchors = torch.arange(0, len(tokens), _ANCHOR_STRIDE, device=tokens.device)
        states = draft.served_states(embedding, context, tokens, anchors, _DEPTH).flatten(0, 1)
        fit.add(states, torch.ones_like(states[:, :1]))
    draft.candidate_selector.hidden_projection.weight.mul_(_LEFT_RANDOM).add_(fit.solve(ridge=1.0).T)
