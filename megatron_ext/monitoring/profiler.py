"""A torch profiler trace of one step."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def traced(path: Path) -> Iterator[None]:
    """Writes a Chrome trace, which Perfetto opens. It covers CUDA where there is one."""
    # torch 2.11 advises `acc_events`, which would turn every event into a Python object: a minute for a large step.
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
