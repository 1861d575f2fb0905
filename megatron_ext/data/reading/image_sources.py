"""Names the image files that some sources point to, which are as much their contents as their text is."""

import errno
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.folders import files_of, format_of
from megatron_ext.data.reading.image_files import find_file, is_path
from megatron_ext.data.reading.messages import image_parts
from megatron_ext.data.reading.records import BadRecord, open_text, source_digest
from megatron_ext.data.reading.shapes import parse_without_reading
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.files import digest, file_digest, staging

# The quoted word "image", "images" or "image_url". It begins with plain letters, which are quick to search for.
_NAMES_AN_IMAGE = re.compile(r'(?:mage(?<="[iI]mage)(?:s|_url)?|MAGES?)\\*"')
_BLOCK_CHARS = 1 << 22


def image_files_digest(sources: Sequence[Source], config: DataConfig, memo: Path) -> str:
    """Changes when one of the files does, comes or goes. While none is touched, none is read a second time."""
    places = [[str(path.absolute()) for path in files_of(source)] for source in sources]
    key = digest([[source_digest(source, memo) for source in sources], places, config.max_record_chars])

    def files() -> Iterator[Path | None]:
        for line in _remembered(memo / f"image-paths-{key}", lambda: _references(sources, config)):
            folder, reference = json.loads(line)
            try:
                yield find_file(reference, folder and Path(folder), config.image_rules)
            except BadRecord:  # Reading the data in earnest refuses it, or counts it.
                yield None

    def contents() -> list[str]:
        return [_hashed(path and _contents(path, config.max_image_bytes) for path in files())]

    stamps = _hashed(path and _stamp(path) for path in files())
    return "".join(_remembered(memo / f"images-{digest([stamps, config.max_image_bytes])}", contents))


def _references(sources: Sequence[Source], config: DataConfig) -> Iterator[str]:
    for _, record in read_sources([one for one in sources if _may_have_paths(one, config)], config.max_record_chars):
        with suppress(BadRecord):
            for part in image_parts(parse_without_reading(record, set()).messages):
                if is_path(reference := part["image_url"]["url"]):
                    yield json.dumps([record.folder and str(record.folder.absolute()), reference])


def _may_have_paths(source: Source, config: DataConfig) -> bool:
    """Searching JSON for a word is far quicker than parsing it."""
    files = files_of(source)
    if not files:
        return bool(config.image_folders)  # A hub dataset has no folder of its own.
    return bool(source.fields) or any("json" not in format_of(path) or _names_an_image(path) for path in files)


def _names_an_image(path: Path) -> bool:
    tail = ""
    with suppress(OSError, ValueError), open_text(path) as text:  # Reading its records names any damage.
        while block := text.read(_BLOCK_CHARS):
            if _NAMES_AN_IMAGE.search(tail + block):
                return True
            tail = block[-32:]
        return False
    return True


def _stamp(path: Path) -> list[object]:
    stat = path.stat()
    return [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _contents(path: Path, max_bytes: int) -> str | None:
    with suppress(PermissionError):  # It is a broken record, as one that is too big is.
        return file_digest(path) if path.stat().st_size <= max_bytes else None
    return None


def _hashed(values: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for batch in itertools.batched(values, 1024):
        hashed.update(json.dumps(batch).encode())
    return hashed.hexdigest()[:16]


def _remembered(note: Path, lines: Callable[[], Iterable[str]]) -> Iterator[str]:
    """Where the note can't be written, the lines are made every time."""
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
