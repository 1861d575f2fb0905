"""A torch profiler trace of one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def traced(path: Path) -> Iterator[None]:
    """Writes a Chrome trace, which Perfetto opens. It covers CUDA where there is one."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
