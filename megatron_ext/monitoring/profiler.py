"""A torch profiler trace of one step."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def traced(path: Path) -> Iterator[None]:
    """Profiles the block, including CUDA if there is a GPU, and writes a Chrome trace, which Perfetto can open."""
    # torch 2.11 suggests `acc_events`, but that turns every event into a Python object, which takes a minute for a
    # large step.
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
