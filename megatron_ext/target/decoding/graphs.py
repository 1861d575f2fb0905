"""Replays a decoding step from a CUDA graph, so that the host makes one launch in place of a thousand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_ROW_MULTIPLE = 16


def graph_rows(streams: int, slots: int) -> int:
    """Returns the batch size of the graph that runs this many streams. Its other rows idle."""
    return min(-(-streams // _ROW_MULTIPLE) * _ROW_MULTIPLE, slots)


class Graphs:
    """One graph for each batch size, captured when that size is first met.

    A step must read and write only tensors that outlive the graphs. All graphs can then share one memory pool.
    """

    def __init__(self, forbid_waits: bool = False) -> None:
        """With `forbid_waits`, a step that waits for the device raises before its capture could fail half-way."""
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._forbid_waits = forbid_waits

    def run(self, rows: int, step: Callable[[], None]) -> None:
        if rows in self._graphs:
            self._graphs[rows].replay()
            return
        graph = torch.cuda.CUDAGraph()
        with self._own_stream():
            # This call is the real step. It also compiles the kernels, and a capture then runs nothing.
            with _waits_raise(self._forbid_waits):
                step()
            torch.cuda.synchronize()
            # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._graphs[rows] = graph

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Switches to a side stream, because CUDA can't capture the default one.

        Nothing runs on both streams at once, so no memory is reused early.
        """
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()


@contextmanager
def _waits_raise(enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
