"""RMS norm, RoPE and SwiGLU on the torch path."""

import torch
from torch import Tensor
from torch.nn import functional as F


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], weight.to(states.dtype), eps)


def add_rms_norm(states: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed = residual + states
    return rms_norm(summed, weight, eps), summed


def rotate(states: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to [..., heads, head_dim]. `angles` is [..., 2, head_dim]: (cos, cos), and then (-sin, sin)."""
    return torch.addcmul(states * angles[..., :1, :], states.roll(states.shape[-1] // 2, -1), angles[..., 1:, :])


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
