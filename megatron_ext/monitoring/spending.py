"""Counts the device time that a run's commands have taken, over all its stages and resumes.

Each command has one empty file, whose name holds its time so far. Renaming is atomic, so a kill loses at most a minute.
"""

import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_ext.errors import Interrupted

_FOLDER = ".spent-v1"
_ENTRY = re.compile(r"(?P<recipe>\w+)\.(?P<device_type>\w+)\.\w+\.(?P<milliseconds>\d+)")
_EVERY_S = 60


class Spending:
    """One command's device time. It notes nothing outside `counting`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stem: Path | None = None
        self._entry: Path | None = None
        self._devices, self._started = 0, 0.0

    @contextmanager
    def counting(self, run: Path, recipe: str, device_type: str, devices: int, started: float) -> Iterator[None]:
        """Counts from `started`, by `time.monotonic`. A command that is refused within a minute leaves no entry."""
        self._stem = run / _FOLDER / f"{recipe}.{device_type}.{uuid.uuid4().hex}"
        self._devices, self._started, ended = devices, started, threading.Event()

        def keep_noting() -> None:
            while not ended.wait(_EVERY_S):
                self.note()

        thread = threading.Thread(target=keep_noting, daemon=True)
        thread.start()
        try:
            yield
            self.note()
        except Interrupted:
            self.note()
            raise
        finally:
            ended.set()
            thread.join()
            self._stem = None

    def note(self) -> None:
        """Brings the entry up to date, if the run has a folder."""
        with self._lock, suppress(FileNotFoundError):
            if self._stem:
                milliseconds = round(1000 * self._devices * (time.monotonic() - self._started))
                entry = Path(f"{self._stem}.{max(milliseconds, 0)}")
                entry.parent.mkdir(exist_ok=True)
                if self._entry and self._entry.exists():
                    self._entry.rename(entry)
                else:
                    entry.touch()
                self._entry = entry


def hours_spent(run: Path) -> dict[str, Counter[str]]:
    """Returns the device-hours of the run's commands, by type of device and then by recipe. A CPU counts once."""
    hours: dict[str, Counter[str]] = {}
    for entry in filter(None, (_ENTRY.fullmatch(path.name) for path in sorted((run / _FOLDER).glob("*")))):
        spent = {entry["recipe"]: int(entry["milliseconds"]) / 3.6e6}
        hours.setdefault(entry["device_type"], Counter()).update(spent)
    return hours
