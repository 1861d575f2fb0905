"""Writes files atomically, so that a kill or a full disk never leaves half of one, and computes their digests."""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_ext.errors import UserError, one_line, require

logger = logging.getLogger(__name__)

_STAGED = re.compile(r"\..*\.(?:(?P<host>[0-9a-f]{16})-(?P<pid>\d+)-)?[0-9a-f]{8}\.partial", re.DOTALL)
_ABANDONED_AFTER_S = 24 * 3600


class DamagedFile(UserError, ValueError):
    """A stored file is not as it was written. The message names the file."""


def flush(path: Path) -> None:
    """Forces a file's bytes, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(staged: Path, final: Path) -> None:
    """Renames a finished file or folder to its final name, and flushes it to the disk."""
    for path in [*staged.rglob("*"), staged]:
        flush(path)
    # A rename can't replace a folder, so the old one is moved aside until the new one is in place.
    aside = final.with_name(f".{final.name}.old")
    remove(aside)
    if final.is_dir():
        final.rename(aside)
    staged.replace(final)
    flush(final.parent)
    remove(aside)


@contextmanager
def staging(final: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which becomes `final` only if the block succeeds.

    If `final` is a symbolic link, its target is replaced.
    """
    final = final.resolve() if final.is_symlink() else final
    with scratch_beside(final) as staged:
        yield staged
        publish(staged, final)


@contextmanager
def scratch_beside(final: Path) -> Iterator[Path]:
    """Yields an unused path beside `final`. It is removed after the block or, after a kill, by `clear_abandoned`."""
    final.parent.mkdir(parents=True, exist_ok=True)
    staged = final.with_name(f".{final.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield staged
    except OSError as error:  # The error of a failed write, as on a full disk, names no file.
        if error.errno and error.filename is None:
            error.filename = str(final)
        raise
    finally:
        remove(staged)


def clear_leftovers(folder: Path) -> None:
    """Removes the temporary files that a killed process left. No other process may be writing in the folder."""
    for pattern in (".*.partial", ".*.old"):
        for path in folder.glob(pattern):
            remove(path)


def clear_abandoned(folder: Path) -> None:
    """Removes dead processes' temporary files from a folder in which others may be writing.

    A file that another host staged counts as abandoned after a day.
    """
    for path in folder.glob(".*.partial") if os.access(folder, os.W_OK) else []:
        with suppress(FileNotFoundError):  # The file may just have been published, or cleared by another run.
            if owner := _STAGED.fullmatch(path.name):
                is_dead = owner["host"] == _host() and not Path("/proc", owner["pid"]).exists()
                if is_dead or time.time() - path.lstat().st_mtime > _ABANDONED_AFTER_S:
                    remove(path)


def _host() -> str:
    """Returns a digest of the host, PID namespace and user, within which this process can look up process ids."""
    return digest([socket.gethostname(), str(Path("/proc/self/ns/pid").readlink()), os.getuid()])


def write_text(path: Path, text: str) -> None:
    with staging(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="surrogateescape")


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged: it is not JSON ({one_line(error)}). Restore or delete it.") from error


def write_sealed(path: Path, value: dict[str, Any]) -> None:
    write_json(path, {**value, "checksum": digest(value)})


def read_sealed(path: Path, sealed_since: int = 1) -> dict[str, Any]:
    """Reads and checks what `write_sealed` wrote. Only a format version before `sealed_since` may lack its checksum."""
    value = read_json(path)
    if isinstance(value, dict):
        checksum = value.pop("checksum", None)
        if checksum == digest(value) or (checksum is None and value.get("version") in range(1, sealed_since)):
            return value
    raise DamagedFile(f"{path} is damaged: it fails its checksum. Restore or delete it.")


def sealed_line(text: bytes) -> bytes:
    """Prefixes a line with its CRC-32. `text` must be one line, including its line break."""
    return b"%08x %b" % (zlib.crc32(text), text)


def unsealed_line(line: bytes) -> bytes | None:
    """Returns a sealed line without its checksum, or None if it is damaged."""
    return line[9:] if line == sealed_line(line[9:]) else None


def read_journal(path: Path, keys: Sequence[str] = ()) -> Iterator[Any]:
    """Yields the rows of a JSON Lines file that we appended to, each of which must have these `keys`.

    A last line with no line break was cut short by a kill, and is skipped.
    """
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.endswith(b"\n"):
                    row = json.loads(line)
                    _ = [row[key] for key in keys]
                    yield row
            except (ValueError, LookupError, TypeError) as error:
                raise DamagedFile(f"{path}, line {number} is damaged. Delete that line, and run again.") from error


def require_version(found: object, known: int, what: Path) -> None:
    """Refuses a format version that this release can't read. It reads every version from 1 to `known`."""
    require(
        found in range(1, known + 1),
        f"{what} has format version {found}, and this release reads up to {known}. Upgrade to open it.",
    )


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Describes how two flat dicts differ, or returns "" if they don't."""
    stored, wanted = json.loads(json.dumps([stored, wanted]))
    keys = [key for key in stored | wanted if stored.get(key) != wanted.get(key)]
    return "; ".join(f"{key} was {stored.get(key)} and is now {wanted.get(key)}" for key in keys)


def digest(value: Any) -> str:
    """Returns a short hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(paths: Sequence[Path], memo: Path, after_each: Callable[[], None] = lambda: None) -> str:
    """Returns a short hash of the files' bytes.

    Each file's hash is cached in the folder `memo`, so an untouched file is read only once.
    """

    def remembered(path: Path) -> str:
        stat = path.stat()
        note = memo / digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        if note.exists() and (known := unsealed_line(note.read_bytes())):
            return known.decode().strip()
        found = file_digest(path)
        try:
            write_text(note, sealed_line(f"{found}\n".encode()).decode())
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            logger.info("%s is read-only, so %s is read in full at every start.", memo, path)
        return found

    digests = []
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(remembered, paths):
            digests.append(found)
            after_each()
    return digest(digests)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e7 else f"{size / 1e6:.2f} MB"
