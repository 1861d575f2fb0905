"""Maps a function over blocks in forked processes, and notices when one dies.

`ProcessPoolExecutor` is not used, because it hangs if a worker is killed while it sends a result, or ignores SIGTERM.
"""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from megatron_ext.errors import UserError


def in_workers[T, R](
    function: Callable[[T], R], blocks: Iterable[T], workers: int, waiting: Callable[[], None]
) -> Generator[R]:
    """Yields `function(block)` for each block, in order, with one block in each worker at a time.

    `waiting` is called once a second while a result is pending.
    """
    with ExitStack() as stack:
        busy: deque[_Worker] = deque()
        for block in blocks:
            if len(busy) < workers:
                worker, results = _Worker(function, [other.pipe for other in busy]), []
                stack.callback(worker.end)
            else:
                worker = busy.popleft()
                results = [worker.receive(waiting)]
            worker.send(block)
            busy.append(worker)
            yield from results
        for worker in busy:
            yield worker.receive(waiting)


class _Worker:
    """A worker process with its own pipe. It is forked, so that it needn't import anything again."""

    def __init__(self, function: Callable[[Any], Any], other_pipes: list[Connection]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(function, theirs, [self.pipe, *other_pipes]))
        self._process.start()
        theirs.close()

    def send(self, block: Any) -> None:
        with suppress(ConnectionError):  # If the worker has died, `receive` reports it.
            self.pipe.send(block)

    def receive(self, waiting: Callable[[], None]) -> Any:
        while not self.pipe.poll(1):
            waiting()
        try:
            result, error = self.pipe.recv()
        except (EOFError, OSError) as ended:
            self._process.join()
            raise UserError(
                f"A tokenising worker died with status {self._process.exitcode}. If it ran out of memory, lower "
                "data.workers. The same command resumes after the records that are done."
            ) from ended
        if error is not None:
            raise error
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(function: Callable[[Any], Any], pipe: Connection, parents_ends: list[Connection]) -> None:
    gc.freeze()  # A forked process must never free a CUDA tensor that it inherited.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # Image processors use torch, and OpenMP's threads don't survive a fork.
        torch.set_num_threads(1)
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):  # Slurm signals every process of a job.
        signal.signal(number, signal.SIG_IGN)
    for end in parents_ends:  # Closing these copies lets the parent's death close the pipe.
        end.close()
    with suppress(EOFError, OSError):
        while True:
            block = pipe.recv()
            outcome: tuple[Any, Exception | None]
            try:
                outcome = function(block), None
            except Exception as error:
                if not isinstance(error, UserError):
                    error.add_note(traceback.format_exc())  # Pickling drops the traceback.
                outcome = None, error
            pipe.send(outcome)
