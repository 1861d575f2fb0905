"""Runs a mixture of experts as two grouped products, with one fused pass after each and no wait for the device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megatron_ext.kernels.fused_elementwise import swiglu
from megatron_ext.kernels.fused_experts import clamped_swiglu, combine
from megatron_ext.target.fusion import Fusion

type _Activation = Callable[[Any, Tensor, Tensor], Tensor]
"""An activation takes the experts' module, the first product without its bias, and each row's expert."""
_ALIGNMENT_BYTES = 16
"""torch's grouped product refuses a matrix whose rows are not aligned to this."""


def candidates(decoder: nn.Module) -> Iterator[list[Fusion]]:
    """Yields the forms that each layer's experts may have. `fusion.proven` finds which form is the model's."""
    for module in decoder.modules():
        if hasattr(module, "has_gate") and _is_aligned(getattr(module, "down_proj", None)):
            fused = _clamped_swiglu if module.has_bias else _swiglu
            forms = [fused, _own_activation] if module.has_gate else [_own_activation]
            yield [Fusion("experts", module, "forward", partial(_experts, module, form)) for form in forms]


def _is_aligned(weight: Any) -> bool:
    is_stack = isinstance(weight, Tensor) and weight.ndim == 3 and weight.is_floating_point()
    return is_stack and not any(size * weight.itemsize % _ALIGNMENT_BYTES for size in weight.shape[1:])


def _experts(module: Any, activation: _Activation, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Runs the experts on [tokens, hidden]. `chosen` and `weights` come from the router, as [tokens, choices]."""
    first, second = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if not module.is_transposed:
        first, second = first.mT, second.mT
    experts, order = chosen.flatten().int().sort()
    everyone = torch.arange(len(first), dtype=torch.int32, device=states.device)
    ends = torch.searchsorted(experts, everyone, right=True, out_int32=True)
    projected = F.grouped_mm(states.index_select(0, order // chosen.shape[1]), first, offs=ends)
    results = F.grouped_mm(activation(module, projected, experts), second, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    biases = module.down_proj_bias if module.has_bias else None
    return combine(results, places.view_as(chosen), weights, biases, chosen)


def _swiglu(_: Any, projected: Tensor, __: Tensor) -> Tensor:
    return swiglu(*projected.chunk(2, -1))


def _clamped_swiglu(module: Any, projected: Tensor, experts: Tensor) -> Tensor:
    return clamped_swiglu(projected, module.gate_up_proj_bias, experts, module.alpha, module.limit)


def _own_activation(module: Any, projected: Tensor, experts: Tensor) -> Tensor:
    if module.has_bias:
        projected += (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)[experts]
    return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
