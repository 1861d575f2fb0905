"""Ways to measure time and memory, and to give a spread, that need only torch."""

import re
import statistics
import time
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def clock_for(device: str) -> Callable[[], float]:
    """Returns the wall clock for a GPU. A CPU's is the process's own time, which a shared host disturbs less."""
    return time.process_time if device == "cpu" else time.perf_counter


def extra_peak_bytes(work: Callable[[], object], device: str) -> int:
    """Returns the extra memory that `work` takes.

    On a CPU this is resident memory, so call it before the allocator has anything to reuse.
    """
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    work()
    return resident_bytes("VmHWM") - before


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class LiveBytes(TorchDispatchMode):
    """A count of the bytes of the tensors that are made, for as long as they live. It works on meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[int, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return False  # Automodel asks whether there is padding on the left.
        if operation is torch.ops.aten.addmm.dtype_out and args[0].is_meta:
            return kwargs["out"]  # torch 2.11 has no meta kernel for it.
        result = operation(*args, **(kwargs or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def spread(values: Collection[float], form: str = ".2f") -> str:
    """Formats the median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
