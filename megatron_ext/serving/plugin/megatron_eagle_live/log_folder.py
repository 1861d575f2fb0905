"""The call log's files. Each API server appends to one of its own, so replicas share the folder without a lock."""

import errno
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from .settings import Settings

OUR_FILE = re.compile(r"calls-\d{8}T\d{12}-[0-9a-f]{8}\.jsonl")
_LARGEST_FILE, _FEWEST_FILES, _LONGEST_USE_S = 64_000_000, 16, 3600


class PartlyWritten(Exception):
    """The disk took only the first `lines` lines. The system's error is the cause."""

    def __init__(self, lines: int) -> None:
        self.lines = lines


@dataclass
class _OpenFile:
    path: Path
    descriptor: int
    opened: float
    size: int = 0

    def is_in_place(self) -> bool:
        """Returns False once a purge, or another replica's cap, has removed or replaced the file."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self.descriptor))
        except FileNotFoundError:
            return False


class LogFolder:
    """Appends lines to files that rotate, and deletes the oldest files to stay within the cap."""

    def __init__(self, settings: Settings, on_unread_deleted: Callable[[int], None]) -> None:
        self._settings, self._on_unread_deleted = settings, on_unread_deleted
        self._cap = int(settings.max_gb * 1e9)
        self._file_size = min(_LARGEST_FILE, self._cap // _FEWEST_FILES)
        self._file: _OpenFile | None = None

    def append(self, lines: Sequence[bytes]) -> None:
        """Writes the lines in turn, and raises `PartlyWritten` at the first that fails."""
        done = 0
        while done < len(lines):
            data, written = b"", 0
            try:
                file = self._file_with_room(len(lines[done]))
                data = _as_many_as_fit(lines[done:], self._file_size - file.size)
                while written < len(data):
                    written += os.write(file.descriptor, data[written:])
                file.size += written
            except OSError as error:
                # Nothing may follow half of a line. An empty file stays open, so that a full disk gets no more of them.
                if written or (self._file and self._file.size):
                    self.close()
                raise PartlyWritten(done + data.count(b"\n", 0, written)) from error
            done += data.count(b"\n")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # NFS repeats a failed write's error here, and the descriptor is freed anyway.
                os.close(file.descriptor)

    def _file_with_room(self, needed: int) -> _OpenFile:
        if file := self._file:
            is_recent = time.monotonic() - file.opened < _LONGEST_USE_S
            if file.size + needed <= self._file_size and is_recent and file.is_in_place():
                return file
        if needed > self._cap:
            raise OSError(errno.EFBIG, "A call is larger than serve.max_gb")
        self.close()
        self._settings.logs.mkdir(0o700, parents=True, exist_ok=True)
        self._make_room(max(needed, self._file_size))
        path = self._settings.logs / f"calls-{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}.jsonl"
        self._file = _OpenFile(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), time.monotonic())
        return self._file

    def _make_room(self, needed: int) -> None:
        files = []
        for path in self._settings.logs.iterdir():
            with suppress(FileNotFoundError):  # Another replica has just deleted it.
                if OUR_FILE.fullmatch(path.name):
                    stat = path.stat()
                    files.append((stat.st_mtime_ns, path, stat.st_size))
        excess = sum(size for _, _, size in files) + needed - self._cap
        for _, path, size in sorted(files):
            if excess <= 0:
                return
            excess -= size
            with suppress(FileNotFoundError):  # The replica that deletes a file counts its calls.
                unread = self._unread_calls(path)
                path.unlink()
                self._on_unread_deleted(unread)

    def _unread_calls(self, path: Path) -> int:
        try:
            read = json.loads(self._settings.logs_read.read_bytes())["bytes"].get(path.name, 0)
        except (OSError, ValueError, KeyError):  # No refresh is known to have read anything.
            read = 0
        with path.open("rb") as file:
            file.seek(read)
            return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))


def _as_many_as_fit(lines: Sequence[bytes], room: int) -> bytes:
    """Joins the first line, and as many more as leave the whole within `room` bytes."""
    count, room = 1, room - len(lines[0])
    while count < len(lines) and len(lines[count]) <= room:
        count, room = count + 1, room - len(lines[count])
    return b"".join(lines[:count])
