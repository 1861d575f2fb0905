"""Launches every Triton kernel, and holds the few things that differ under Triton's interpreter.

On meta tensors a launch does nothing, but it can be watched. That is how kernels are counted and compiled with no GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""True if TRITON_INTERPRET=1 was set when Triton was imported."""


@dataclass(frozen=True)
class Launch:
    """One call of a kernel."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


_watchers: list[Callable[[Launch], None]] = []


@contextmanager
def watch_launches(watcher: Callable[[Launch], None]) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launches a kernel, whose first argument must be a tensor.

    Each new value of a constant compiles the kernel again, so no constant may depend on a sequence length.
    """
    if not all(grid):
        return
    for watcher in _watchers:
        watcher(Launch(kernel, grid, arguments, constants))
    if not arguments[0].is_meta:
        kernel[grid](*arguments, **constants)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor itself if each `tensor[i]` is contiguous, as in a slice of columns, or else a copy."""
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()


def rows_per_program(columns: int, on_gpu: int) -> int:
    """Returns a tile's rows. The interpreter pays for each operation, whatever its size, so it gets far more."""
    return max(min((1 << 17) // columns, 256), 1) if INTERPRETED else on_gpu


def _interpreted_range(*bounds: Any) -> range:
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


loop = _interpreted_range if INTERPRETED else tl.range
"""A `range` for bounds that come from data. Triton 3.6's interpreter can't read those with numpy 2.5."""


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Returns `total + left @ right` in fp32. Operands in fp32 are not rounded to TF32."""
    if INTERPRETED:  # The interpreter would multiply the bits of bf16 as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
