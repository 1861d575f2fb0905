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
    """One implementation of the operations between a draft's matrix products. All but `score` work with autograd."""

    attend: Callable[[Tensor, Context, Spans, OwnKeys | None], Tensor]
    """Attention for queries of [rows, heads, head_dim]. One softmax covers a row's context span and own keys."""
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    """RMS norm, which takes (states, weight, eps)."""
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    """A residual add and RMS norm, which takes (states, residual, weight, eps) and returns the norm and the sum."""
    rotate: Callable[[Tensor, Tensor], Tensor]
    """RoPE, which takes states of [rows, heads, head_dim] and the [rows, 2, head_dim] angles of `Rotary`."""
    swiglu: Callable[[Tensor, Tensor], Tensor]
    """SwiGLU, which takes (gate, up)."""
    score: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """The loss. It takes (loss, logits, teacher, wanted, places, top_k, rates=None).

    It returns each row's loss and two flags. Row r of `logits` is compared with the probabilities `teacher[places[r]]`
    or the token `wanted[places[r]]`, and is overwritten with its loss's gradient. The flags say whether that token is
    the `argmax`, and whether fewer than `top_k` logits are above it. Both are false for a token of -1.

    `rates` is filled with each row's acceptance rate. Without it, a hard loss needs no teacher.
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
"""The path for each `draft.kernels`. A run resolves `auto` with `selection.choose_kernels`, which tests it first."""
