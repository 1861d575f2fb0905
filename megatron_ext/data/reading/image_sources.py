"""Computes a digest of the image files that data sources refer to, since those are part of the data."""

import errno
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.folders import files_of
from megatron_ext.data.reading.image_files import find_file, is_path
from megatron_ext.data.reading.messages import image_parts
from megatron_ext.data.reading.records import BadRecord, source_digest
from megatron_ext.data.reading.shapes import parse_without_reading
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.files import digest, file_digest, staging


def image_files_digest(sources: Sequence[Source], config: DataConfig, memo: Path) -> str:
    """Returns a digest that changes when a referenced image file changes, appears or disappears.

    The result is cached in `memo`, so the files are read again only after one of them is touched.
    """
    places = [[str(path.absolute()) for path in files_of(source)] for source in sources]
    key = digest([[source_digest(source, memo) for source in sources], places, config.max_record_chars])

    def files() -> Iterator[Path | None]:
        for line in _remembered(memo / f"image-paths-{key}", lambda: _references(sources, config)):
            folder, reference = json.loads(line)
            try:
                yield find_file(reference, folder and Path(folder), config.image_rules)
            except BadRecord:  # Tokenising the record later refuses it, or counts it as broken.
                yield None

    def contents() -> list[str]:
        return [_hashed(path and _contents(path, config.max_image_bytes) for path in files())]

    stamps = _hashed(path and _stamp(path) for path in files())
    return "".join(_remembered(memo / f"images-{digest([stamps, config.max_image_bytes])}", contents))


def _references(sources: Sequence[Source], config: DataConfig) -> Iterator[str]:
    # A hub dataset has no folder of its own, so its paths can only lead into `data.image_folders`.
    with_folders = [source for source in sources if files_of(source) or config.image_folders]
    for _, record in read_sources(with_folders, config.max_record_chars):
        with suppress(BadRecord):
            for part in image_parts(parse_without_reading(record, set()).messages):
                if is_path(reference := part["image_url"]["url"]):
                    yield json.dumps([record.folder and str(record.folder.absolute()), reference])


def _stamp(path: Path) -> list[object]:
    stat = path.stat()
    return [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _contents(path: Path, max_bytes: int) -> str | None:
    with suppress(PermissionError):  # An unreadable image makes a broken record, as an oversized one does.
        return file_digest(path) if path.stat().st_size <= max_bytes else None
    return None


def _hashed(values: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for batch in itertools.batched(values, 1024):
        hashed.update(json.dumps(batch).encode())
    return hashed.hexdigest()[:16]


def _remembered(note: Path, lines: Callable[[], Iterable[str]]) -> Iterator[str]:
    """Yields `lines()` through the cache file `note`. If that can't be written, the lines are computed every time."""
    if not note.exists():
        try:
            with staging(note) as staged, staged.open("w", encoding="ascii") as file:
                file.writelines(f"{line}\n" for line in lines())
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            yield from lines()
            return
    with note.open(encoding="ascii") as file:
        yield from (line.removesuffix("\n") for line in file)
