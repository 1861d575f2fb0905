"""The queue of finished calls, and the thread that writes them. Nothing that a request runs waits for either."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from .log_folder import LogFolder, PartlyWritten
from .records import Call, SignedUrl
from .settings import Settings

logger = logging.getLogger("vllm.megatron_eagle")

LOSSES = {
    "slow_disk": "were not logged, as the disk doesn't keep up. Lower serve.sample",
    "write_error": "were not logged, as they could not be written",
    "deleted_unread": "were deleted before a refresh had read them. Raise serve.max_gb, or lower serve.sample",
    "adapter": "were not logged, as a LoRA adapter answered them, and not the target",
    "no_token_ids": "were not logged, as their prompts have embeddings",
    "signed_url": "were not logged, as an image's URL has a query or a password, which may be a key",
}
"""The outcomes of a call besides `logged`, each with the end of its warning."""
_MOST_QUEUED_BYTES = 256 << 20
_BATCH_BYTES = 128 << 10
"""The most that is encoded between two writes. Encoding holds the GIL, and a write gives it back to the server."""
_WAKES_EVERY_S, _WARNS_EVERY_S, _CLOSES_WITHIN_S = 0.25, 600, 5


class CallLog:
    """One API server's log. `on_count` gets each outcome with its number of calls, from any thread."""

    def __init__(self, settings: Settings, on_count: Callable[[str, int], None]) -> None:
        self._folder, self._on_count = LogFolder(settings, lambda calls: self.count("deleted_unread", calls)), on_count
        self._queue: deque[tuple[Call, int]] = deque()
        self._bytes_added = self._bytes_taken = 0  # Only one thread changes each, so they need no lock.
        self._counts, self._warned_at = Counter[str](), dict[str, float]()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="call-log", daemon=True)
        self._thread.start()

    def add(self, call: Call) -> None:
        size = call.size()
        if self._bytes_added - self._bytes_taken + size > _MOST_QUEUED_BYTES:
            self.count("slow_disk")
        else:
            self._bytes_added += size
            self._queue.append((call, size))

    def count(self, outcome: str, calls: int = 1, cause: str = "") -> None:
        self._on_count(outcome, calls)
        self._counts[outcome] += calls
        is_due = time.monotonic() - self._warned_at.get(outcome, -_WARNS_EVERY_S) >= _WARNS_EVERY_S
        if calls and outcome in LOSSES and is_due:
            self._warned_at[outcome] = time.monotonic()
            logger.warning("So far, %d calls %s%s.", self._counts[outcome], LOSSES[outcome], cause and f" ({cause})")

    def close(self) -> None:
        """Writes the calls that are waiting, unless the disk hangs."""
        self._closing.set()
        self._thread.join(_CLOSES_WITHIN_S)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_WAKES_EVERY_S)
            while lines := self._next_lines():
                self._write(lines)
        self._folder.close()

    def _next_lines(self) -> list[bytes]:
        lines: list[bytes] = []
        length = 0
        while self._queue and length < _BATCH_BYTES:
            call, size = self._queue.popleft()
            self._bytes_taken += size
            try:
                lines.append(call.line())
                length += len(lines[-1])
            except SignedUrl:
                self.count("signed_url")
            except Exception as error:  # One odd request must not end the logging. The error's text may quote it.
                self.count("write_error", cause=type(error).__name__)
        return lines

    def _write(self, lines: list[bytes]) -> None:
        try:
            self._folder.append(lines)
            self.count("logged", len(lines))
        except PartlyWritten as failure:
            self.count("logged", failure.lines)
            self.count("write_error", len(lines) - failure.lines, str(failure.__cause__))
