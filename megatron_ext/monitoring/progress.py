"""Shows progress: as a bar with an ETA on a terminal, and as plain log lines anywhere else."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class Progress:
    """A progress bar on a terminal, and log lines elsewhere."""

    def __init__(self, bar: tqdm, what: str, done: int, total: int) -> None:
        self._bar, self._what, self._total = bar, what, total
        self._first = self._done = done
        self._started = self._last_line = time.monotonic()

    def resize(self, total: int) -> None:
        self._total = self._bar.total = total

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Adds `count` to the progress. A `note` is always logged. Without one, a line is logged only occasionally."""
        self._done = min(self._done + count, self._total)
        self._bar.update(count)
        now = time.monotonic()
        if note is not None or (self._bar.disable and now - self._last_line > _SECONDS_BETWEEN_LINES):
            left = (now - self._started) * (self._total - self._done) / max(self._done - self._first, 1)
            parts = [f"{self._what} {self._done}/{self._total}", note, f"ETA {tqdm.format_interval(left)}"]
            logger.info(" | ".join(filter(None, parts)))
            self._last_line = now


@contextmanager
def progress(what: str, total: int, done: int = 0) -> Iterator[Progress]:
    shown = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    bar = tqdm(desc=what, total=total, initial=done, disable=not shown, leave=False, dynamic_ncols=True)
    with bar, logging_redirect_tqdm([logging.getLogger("megatron_ext")]) if shown else nullcontext():
        yield Progress(bar, what, done, total)
