"""Ends a process that hangs, and shows where."""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class Watchdog:
    """A timer that ends a hung process. It runs outside Python, so it fires even inside a collective or a kernel."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s, self._watching = timeout_s, False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Prints every thread's stack and exits, if the block goes `timeout_s` without a `heartbeat`."""
        self._watching = True
        self.heartbeat()
        try:
            yield
        finally:
            self._watching = False
            faulthandler.cancel_dump_traceback_later()

    def heartbeat(self) -> None:
        if self._watching:
            faulthandler.dump_traceback_later(self.timeout_s, exit=True, file=sys.__stderr__ or 2)

    def over[T](self, items: Iterator[T]) -> Iterator[T]:
        """Yields the items. The timer runs while each is produced, and not while the caller uses it."""
        while True:
            with self():
                item = next(items, None)
            if item is None:
                return
            yield item
