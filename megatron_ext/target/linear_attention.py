"""Runs the gated delta rule of hybrids such as Qwen3.5 on packed conversations, with flash-linear-attention.

transformers keeps a layer's convolution and its delta rule in functions of the model's module. Ours stand in for them,
so that neither the convolution nor the recurrent state runs on from one conversation into the next.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.target.fusion import Fusion

_CONVOLUTION, _CHUNKED, _STEPWISE = _FUNCTIONS = (
    "causal_conv1d_fn",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


def delta_rule_source(decoder: nn.Module) -> ModuleType | None:
    """Returns the Python module of the model's gated delta layers, or None if it has no such layers."""
    for layer in decoder.modules():
        source = sys.modules[type(layer).__module__]
        if type(layer).__name__.endswith("GatedDeltaNet") and all(hasattr(source, name) for name in _FUNCTIONS):
            return source
    return None


def stand_ins(source: ModuleType, use_fla: bool, packed: Sequence[int] | None, device: torch.device) -> list[Fusion]:
    """Returns the functions for one pass. `packed` has the lengths of its conversations, if they share one row."""
    functions = _from_fla(packed, device) if use_fla else _from_transformers(source, packed)
    return [Fusion("linear attention", source, name, function) for name, function in functions.items()]


def _from_transformers(source: ModuleType, packed: Sequence[int] | None) -> dict[str, Callable[..., Any]]:
    """Returns the reference functions, unwrapped. transformers' wrappers would use any library that is installed."""
    functions = {name: inspect.unwrap(getattr(source, name)) for name in _FUNCTIONS}
    if not packed:
        return functions
    lengths = list(packed)

    def convolve(states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return torch.cat([functions[_CONVOLUTION](part, *arguments, **options) for part in states.split(lengths, 2)], 2)

    def scan(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
        conversations = zip(*(part.split(lengths, 1) for part in (query, key, value, g, beta)), strict=True)
        return torch.cat([functions[_CHUNKED](*parts, **options)[0] for parts in conversations], 1), None

    return functions | {_CONVOLUTION: convolve, _CHUNKED: scan}


def _from_fla(packed: Sequence[int] | None, device: torch.device) -> dict[str, Callable[..., Any]]:
    # The import takes seconds, and only a hybrid on a GPU needs it.
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    boundaries = {}
    if packed:  # With the host's copy, no layer waits for the device to plan its chunks.
        ends = torch.tensor([0, *accumulate(packed)])
        boundaries = {"cu_seqlens": ends.to(device, non_blocking=True), "cu_seqlens_cpu": ends}

    def convolve(states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **_: Any) -> Tensor:
        """Convolves states of [batch, channels, length]."""
        return causal_conv1d(states.mT.contiguous(), weight, bias, activation=activation, **boundaries)[0].mT

    return {
        _CONVOLUTION: convolve,
        _CHUNKED: partial(_delta_rule, partial(chunk_gated_delta_rule, **boundaries)),
        _STEPWISE: partial(_delta_rule, fused_recurrent_gated_delta_rule),
    }


def _delta_rule(kernel: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """Calls the kernel with only its own options. transformers passes the whole model's, which it would refuse."""
    known = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
    return kernel(query, key, value, **{name: options[name] for name in known if name in options})


def gated_norm_candidates(decoder: nn.Module) -> Iterator[list[Fusion]]:
    for module in decoder.modules():
        if type(module).__name__.endswith("RMSNormGated"):
            yield [Fusion("gated norm", module, "forward", partial(_gated_norm, module))]


def _gated_norm(module: Any, states: Tensor, gate: Tensor) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(states, gate, module.weight, None, eps=module.variance_epsilon)
