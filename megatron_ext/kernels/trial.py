"""Runs both paths on the same random tensors, at a draft's sizes, to compare their results and their time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from megatron_ext.errors import one_line
from megatron_ext.kernels.paths import PATHS, Kernels
from megatron_ext.kernels.spans import Context, OwnKeys, Spans
from megatron_ext.monitoring.progress import progress

TOLERANCES = {torch.float32: 1e-3, torch.float16: 8e-3, torch.bfloat16: 5e-2}
"""The limits on any result's worst row. Rounding stays well below them, and a wrong row is off by about a half."""
_MOST_LOGITS = 1 << 26
_Part = Callable[[Kernels], Sequence[Tensor]]


class Sizes(Protocol):
    """The fields of a draft's spec that the trial reads."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def slots(self) -> int:
        """The rows of a block, which see one another's keys. An autoregressive draft has 1."""


@dataclass(frozen=True)
class Trial:
    """The result of the trial on one device."""

    fault: str | None
    """The reason why the fused path can't be used, or None."""
    error: float = 0.0
    triton_seconds: float = 0.0
    torch_seconds: float = 0.0


@torch.enable_grad()
@progress("compiling and checking the kernels")
def run_trial(sizes: Sizes, loss: str, dtype: torch.dtype, device: torch.device) -> Trial:
    work, worst = _Work(sizes, loss, dtype, device), 0.0
    for name, part in work.parts.items():
        expected = part(PATHS["torch"])
        try:
            errors = [_worst_row(*pair) for pair in zip(part(PATHS["triton"]), expected, strict=True)]
        except Exception as error:  # Triton fails in many ways: no C compiler, an old card, too little shared memory.
            return Trial(f"the kernel for {name} failed with {type(error).__name__}: {one_line(error)}")
        worst = float(np.max([worst, *errors]))
        if not worst <= TOLERANCES[dtype]:
            return Trial(f"the kernel for {name} differs from the torch path by {worst:.1e} in {dtype}", worst)
    return Trial(None, worst, work.seconds(PATHS["triton"]), work.seconds(PATHS["torch"]))


def _worst_row(found: Tensor, expected: Tensor) -> float:
    """Returns the largest difference in any row, relative to that row's norm plus the mean norm. NaN propagates."""
    found, expected = (tensor.float().reshape(len(tensor), -1) for tensor in (found, expected))
    sizes = expected.norm(dim=1)
    return float(((found - expected).norm(dim=1) / (sizes + sizes.mean() + 1e-30)).max())


class _Work:
    """A workload that runs each kernel forward and backward, on about one depth of one chunk.

    It is far smaller under the interpreter.
    """

    def __init__(self, sizes: Sizes, loss: str, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._random = dtype, device, torch.Generator(device).manual_seed(0)
        self._rows = rows = 2039 if device.type == "cuda" else 23
        states, weight = self._randn(2, rows, sizes.hidden_size), self._randn(sizes.hidden_size).float()
        turns = self._randn(rows, sizes.head_dim // 2)
        angles = torch.stack([turns.cos().repeat(1, 2), torch.cat([-turns.sin(), turns.sin()], 1)], 1)
        query = self._randn(rows, sizes.heads, sizes.head_dim)

        def norms(kernels: Kernels, states: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
            normed, summed = kernels.add_rms_norm(states, residual, weight, 1e-5)
            return normed + kernels.rms_norm(summed, weight, 1e-5)

        gates = self._randn(2, rows, sizes.intermediate_size)
        self.parts = {
            "attention": self._attention(query, sizes.kv_heads, sizes.slots),
            "RMS norm": self._with_gradients(norms, *states, weight),
            "RoPE": self._with_gradients(lambda kernels, states: kernels.rotate(states, angles), query),
            "SwiGLU": self._with_gradients(lambda kernels, gate, up: kernels.swiglu(gate, up), *gates),
            loss: self._loss(loss, sizes.vocab_size, rated=sizes.slots > 1),
        }

    def seconds(self, kernels: Kernels) -> float:
        """Returns the best time of a few rounds. Every kernel has been compiled by now."""
        device, times = torch.get_device_module(self._device), []
        for _ in range(5 if self._device.type == "cuda" else 1):
            device.synchronize()
            started = time.perf_counter()
            for part in self.parts.values():
                part(kernels)
            device.synchronize()
            times.append(time.perf_counter() - started)
        return min(times)

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=self._dtype, device=self._device)

    def _with_gradients(self, forward: Callable[..., Tensor], *inputs: Tensor) -> _Part:
        """Returns a part that runs `forward` and its backward pass. The output must have the first input's shape."""
        leaves, grad = [tensor.clone().requires_grad_() for tensor in inputs], self._randn(*inputs[0].shape)

        def run(kernels: Kernels) -> Sequence[Tensor]:
            output = forward(kernels, *leaves)
            return [output.detach(), *map(torch.atleast_2d, torch.autograd.grad(output, leaves, grad))]

        return run

    def _attention(self, query: Tensor, kv_heads: int, block: int) -> _Part:
        """Returns a part with two conversations, skipped and repeated anchors, a window, and own keys."""
        query = self._randn(max(len(query) // block, 2) * block, *query.shape[1:])
        (rows, _, dim), sets = query.shape, 3 if block == 1 else 1
        last = np.sort(np.random.default_rng(0).integers(0, 2 * rows, rows // block)).repeat(block)
        first = np.maximum(np.where(last < rows // 3, 0, rows // 3), last - rows * 3 // 2 + np.arange(rows) % block)
        spans, (keys, values) = Spans.of(first, last, self._device), self._randn(2, 2 * rows, kv_heads, dim)

        leaves = [tensor.clone().requires_grad_() for tensor in (query, *self._randn(2, sets, rows, kv_heads, dim))]
        grad = self._randn(*query.shape)

        def run(kernels: Kernels) -> Sequence[Tensor]:
            context = Context.accumulating(keys, values)
            output = kernels.attend(leaves[0], context, spans, OwnKeys(leaves[1], leaves[2], block))
            query_grad, *own_grads = torch.autograd.grad(output, leaves, grad)
            assert context.grads is not None
            return [output.detach(), query_grad, *context.grads, *(own.flatten(0, 1) for own in own_grads)]

        return run

    def _loss(self, loss: str, vocab_size: int, rated: bool) -> _Part:
        rows = min(self._rows, max(_MOST_LOGITS // vocab_size, 1))
        logits, places = self._randn(rows, vocab_size), torch.arange(rows, device=self._device).flip(0)
        # No probability is near the draft's own, where the gradient of min(p, q) jumps and rounding would decide it.
        teacher = (logits.float() + torch.arange(vocab_size, device=self._device) % 2 * 2).softmax(1)[places]
        ranked = logits.topk(min(vocab_size, 4)).indices
        wanted = ranked.gather(1, places[:, None] % ranked.shape[1])[places, 0]

        def run(kernels: Kernels) -> Sequence[Tensor]:
            grad, hard = logits.clone(), loss == "hard_cross_entropy"
            rates = [torch.empty(rows, device=self._device)] if rated and not hard else []
            return [*kernels.score(loss, grad, None if hard else teacher, wanted, places, 2, *rates), grad, *rates]

        return run
