"""The head's MLP in training, dense or with experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from megatron_ext.drafting.wgrad import Matrix, Weights
from megatron_ext.kernels.paths import Kernels

_NAME = "layer.mlp"


class Mlp:
    """Maps [rows, hidden] to the same shape. An expert that gets no row costs nothing, and has a zero gradient."""

    def __init__(self, module: Any, weights: Weights, kernels: Kernels) -> None:
        """`module` is transformers' MLP. It shows which parts the family has, and its router chooses the experts."""
        self._module, self._weights, self._kernels = module, weights, kernels

    def __call__(self, states: Tensor) -> Tensor:
        if not hasattr(self._module, "experts"):
            return self._dense(_NAME, states)
        if hasattr(self._module, "shared_expert_gate"):
            gate = self._weights[f"{_NAME}.shared_expert_gate"](states).sigmoid()
            return self._routed(states) + gate * self._dense(f"{_NAME}.shared_expert", states)
        return self._routed(states) + self._dense(f"{_NAME}.shared_experts", states)

    def _dense(self, name: str, states: Tensor) -> Tensor:
        gate, up, down = (self._weights[f"{name}.{part}_proj"] for part in ("gate", "up", "down"))
        return down(self._kernels.swiglu(gate(states), up(states)))

    def _routed(self, states: Tensor) -> Tensor:
        """Runs the routed experts. The (row, expert) pairs are sorted by expert, so each expert is one product."""
        gate_up, down = (self._weights[f"{_NAME}.experts.{part}_proj"] for part in ("gate_up", "down"))
        shares, chosen = self._route(states)
        experts, order = chosen.flatten().sort(stable=True)
        counts = experts.cpu().bincount(minlength=len(down.value)).tolist()  # This waits for the device.
        pairs = states.index_select(0, order // chosen.shape[1])
        inner = self._kernels.swiglu(*_ByExpert.apply(pairs, gate_up.value, gate_up, counts).chunk(2, -1))
        inner = inner * shares.flatten().index_select(0, order).to(inner.dtype)[:, None]
        outputs = _ByExpert.apply(inner, down.value, down, counts)
        return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(1)

    def _route(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's routing weights and expert indices, both [rows, experts per token]."""
        router, tensors = self._module.gate, {"weight": self._weights[f"{_NAME}.gate"].value}
        if hasattr(router, "e_score_correction_bias"):
            tensors["e_score_correction_bias"] = router.e_score_correction_bias.to(states.device, non_blocking=True)
        _, shares, chosen = functional_call(router, tensors, states)
        return shares, chosen


class _ByExpert(torch.autograd.Function):
    """Maps [pairs, in] to [pairs, out] with matrices of [experts, out, in]. `counts` has each expert's pairs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, value: Tensor, matrices: Matrix, counts: list[int]) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.matrices, ctx.counts = matrices, counts
        outputs = inputs.new_empty(len(inputs), value.shape[1])
        for matrix, rows in _in_use(matrices, counts):
            torch.mm(inputs[rows], matrix.value.T, out=outputs[rows])
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None, None]:
        (inputs,) = ctx.saved_tensors
        input_grad = torch.empty_like(inputs)
        for matrix, rows in _in_use(ctx.matrices, ctx.counts):
            matrix.accumulate(output_grad[rows], inputs[rows])
            torch.mm(output_grad[rows], matrix.value, out=input_grad[rows])
        return input_grad, None, None, None


def _in_use(matrices: Matrix, counts: list[int]) -> Iterator[tuple[Matrix, slice]]:
    start = 0
    for expert, count in enumerate(counts):
        if count:
            yield matrices[expert], slice(start, start + count)
            start += count
