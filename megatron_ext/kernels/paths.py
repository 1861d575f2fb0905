"""The two paths behind `draft.kernels`. They compute the same things, so a method is written once for both."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from megatron_ext.kernels import (
    fused_attention,
    fused_elementwise,
    fused_losses,
    torch_attention,
    torch_elementwise,
    torch_losses,
)
from megatron_ext.kernels.spans import Context, OwnKeys, Spans


@dataclass(frozen=True)
class Kernels:
    """One implementation of all that a draft does between its matrix products. All but `score` work with autograd."""

    attend: Callable[[Tensor, Context, Spans, OwnKeys | None], Tensor]
    """Queries [rows, heads, head_dim] -> the same. One softmax covers a row's span of the context and its own keys."""
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    """(states, weight, eps)."""
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    """(states, residual, weight, eps) -> the norm of their sum, and the sum."""
    rotate: Callable[[Tensor, Tensor], Tensor]
    """(states [rows, heads, head_dim], angles [rows, 2, head_dim]), with the angles of `drafting.layers.Rotary`."""
    swiglu: Callable[[Tensor, Tensor], Tensor]
    """(gate, up)."""
    score: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """(loss, logits, teacher, wanted, places, top_k, rates=None) -> each row's loss, and two flags.

    Row r of `logits` is held against the probabilities `teacher[places[r]]` or the token `wanted[places[r]]`, and is
    overwritten with its loss's gradient. The flags say whether that token is the one that `argmax` guesses, and whether
    fewer than `top_k` are above it. A token of -1 is neither. `rates` is filled with each row's acceptance rate.
    Without it, a hard loss needs no teacher.
    """


def _fused_rotate(states: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[..., angles.shape[-1] // 2 :].unbind(1)
    return fused_elementwise.rotate(states, cos, sin)


TORCH = Kernels(
    attend=torch_attention.attend,
    rms_norm=torch_elementwise.rms_norm,
    add_rms_norm=torch_elementwise.add_rms_norm,
    rotate=torch_elementwise.rotate,
    swiglu=torch_elementwise.swiglu,
    score=torch_losses.score,
)
TRITON = Kernels(
    attend=fused_attention.attend,
    rms_norm=fused_elementwise.rms_norm,
    add_rms_norm=fused_elementwise.add_rms_norm,
    rotate=_fused_rotate,
    swiglu=fused_elementwise.swiglu,
    score=fused_losses.score,
)
PATHS = {"torch": TORCH, "triton": TRITON, "auto": TORCH}
"""By `draft.kernels`. A run replaces `auto` with the answer of `selection.choose_kernels`: no kernel runs unchecked."""
