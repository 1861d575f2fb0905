"""Turns signals and the time limit into a request to stop at the next safe point."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

WARNED = "a warning signal (USR1)"
OUT_OF_TIME = "the time limit"
TERMINATED = "SIGTERM"
_SIGNALS = {signal.SIGUSR1: WARNED, signal.SIGTERM: TERMINATED}


class StopRequest:
    """A request to stop, from a signal or the time limit."""

    def __init__(self) -> None:
        self.stop_at: float | None = None
        """The `time.time()` at which to stop."""
        self._signalled: str | None = None

    def reason(self) -> str | None:
        late = self.stop_at is not None and time.time() >= self.stop_at
        return self._signalled or (OUT_OF_TIME if late else None)

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        def note(number: int, _: object) -> None:
            self._signalled = _SIGNALS[signal.Signals(number)]

        # Python lets only the main thread set signal handlers.
        heard = _SIGNALS if threading.current_thread() is threading.main_thread() else {}
        before = {number: signal.signal(number, note) for number in heard}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
