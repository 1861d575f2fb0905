"""Says what a long stage is doing: as a bar with an ETA on a terminal, and as plain log lines anywhere else.

The lines come from a thread, so a stage that is stuck in one long call still gives them. A short stage says nothing.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

logger = logging.getLogger(__name__)

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 5.0, 30.0
_under_way: list["Progress"] = []
"""The stages that have begun and not ended. Only the last, which is the innermost, speaks."""


class Progress:
    """One stage's progress. Its `total` is None if its length is not known."""

    def __init__(self, bar: tqdm | None, what: str, done: int, total: int | None) -> None:
        self._bar, self._what, self._total = bar, what, total
        self._first = self._done = done
        self._started = time.monotonic()
        self._next_line = self._started + _SECONDS_TO_FIRST_LINE

    def resize(self, total: int) -> None:
        self._total = total
        if self._bar is not None:
            self._bar.total = total

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Adds `count` to the progress. A `note` is logged at once."""
        self._done = self._done + count if self._total is None else min(self._done + count, self._total)
        if self._bar is not None:
            self._bar.update(count)
        if note is not None:
            self._log(note)

    def keep_speaking(self, ended: threading.Event) -> None:
        while not ended.wait(_SECONDS_TO_FIRST_LINE / 5):
            if _under_way[-1:] != [self]:
                continue
            if self._bar is not None:
                self._bar.refresh()
            elif time.monotonic() >= self._next_line:
                self._log(f"{tqdm.format_interval(time.monotonic() - self._started)} so far")

    def _log(self, note: str) -> None:
        now, done, total = time.monotonic(), self._done, self._total
        count = f" {done}/{total}" if total is not None else f" {done:,}" if done else ""
        parts = [self._what + count, note]
        if total is not None and done > self._first:
            parts.append(f"ETA {tqdm.format_interval((now - self._started) * (total - done) / (done - self._first))}")
        logger.info("%s", " | ".join(parts))
        self._next_line = now + _SECONDS_BETWEEN_LINES


@contextmanager
def progress(what: str, total: int | None = None, done: int = 0) -> Iterator[Progress]:
    """Reports on the block, or on a function that it decorates. `what` reads well before a count, if there is one."""
    with ExitStack() as stack:
        bar = None
        if total is not None and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            bar = stack.enter_context(tqdm(desc=what, total=total, initial=done, leave=False, dynamic_ncols=True))
            stack.enter_context(logging_redirect_tqdm([logging.getLogger("megatron_ext")]))
        stage, ended = Progress(bar, what, done, total), threading.Event()
        _under_way.append(stage)
        stack.callback(_under_way.remove, stage)
        speaker = threading.Thread(target=stage.keep_speaking, args=(ended,), name="progress", daemon=True)
        speaker.start()
        stack.callback(speaker.join)
        stack.callback(ended.set)
        yield stage
