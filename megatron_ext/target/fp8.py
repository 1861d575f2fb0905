"""An FP8 copy of the target's linear layers, through which training can read the target's states faster."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron_ext.kernels.fp8 import Quantised, has_fp8, multiply, quantise_fused, quantise_in_torch
from megatron_ext.target.fusion import Fusion, applied, gate_and_up
from megatron_ext.target.model import Target
from megatron_ext.target.size import worth_quantising


class Fp8Copy:
    """The quantised weights. The target uses them only within `in_use`, and stays exact otherwise."""

    def __init__(self, target: Target) -> None:
        self._target = target
        is_fused = target.mode.attention == "triton" and has_fp8(target.device)
        self._quantise = quantise_fused if is_fused else quantise_in_torch
        self._weights = {layer: self._quantise(layer.weight) for layer in worth_quantising(target.decoder)}
        self._latest: tuple[Tensor, Quantised] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        target, exact = self._target, self._target.mode
        linears = [Fusion("FP8", layer, "forward", partial(self._linear, layer)) for layer in self._weights]
        target.mode = replace(exact, fusions=tuple(map(self._with_fused_quantising, exact.fusions)))
        try:
            with applied(linears):
                yield
        finally:
            target.mode, self._latest = exact, None

    def _with_fused_quantising(self, fusion: Fusion) -> Fusion:
        if fusion.kind != "SwiGLU" or fusion.owner.down_proj not in self._weights:
            return fusion
        return replace(fusion, function=partial(self._mlp, fusion.owner))

    def _linear(self, layer: nn.Linear, states: Tensor) -> Tensor:
        # Q, K and V read the same tensor, as do the gate and up projections, so it is quantised only once.
        if self._latest is None or self._latest[0] is not states:
            self._latest = states, self._quantise(states.flatten(0, -2))
        return self._product(layer, self._latest[1], states)

    def _mlp(self, module: Any, states: Tensor) -> Tensor:
        gate, up = gate_and_up(module, states)
        return self._product(module.down_proj, self._quantise(up.flatten(0, -2), gate.flatten(0, -2)), states)

    def _product(self, layer: nn.Linear, rows: Quantised, like: Tensor) -> Tensor:
        return multiply(rows, self._weights[layer], layer.bias, like.dtype).unflatten(0, like.shape[:-1])
