"""Finds the records of a set of logs that no refresh has read.

A log is known by its records, and not by its name, so it may grow, be renamed, be compressed or vanish.
"""

import glob
import hashlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ext.data.config import Source
from megatron_ext.data.reading.records import BadRecord, Record, read_records
from megatron_ext.errors import UserError, require
from megatron_ext.files import digest

_LOG_NAME = re.compile(
    r"\.(jsonl?|ndjson|log|parquet|arrow|csv|tsv)([.-]\d[\d_T-]*)?(\.(gz|zstd?|bz2))?$", re.IGNORECASE
)
"""With or without what rotation adds, as in calls.jsonl.2.gz and calls.log-20260131."""
_MOST_GONE = 256
"""The marks that are kept of files that are gone, in case they come back."""


@dataclass(frozen=True)
class Mark:
    """How far a file was read. It holds none of its text."""

    file: str
    """Changes whenever the file is touched."""
    first: str = ""
    """A digest of its first record."""
    records: int = 0
    chain: str = ""
    """A digest of all those records."""


def log_files(source: Source, ours: Collection[Path]) -> list[Path]:
    """A folder's logs at any depth, or all that a glob matches, but for `ours` and what is in them."""
    path = Path(source.path).expanduser()
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
        files = [file for file in visible if _LOG_NAME.search(file.name)]
    elif path.exists():
        files = [path]
    else:
        fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        require(fixed.is_dir(), f"There are no logs at {source.path}. Give a folder, a glob or a file.")
        files = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    places = [place.resolve() for place in ours]
    return sorted(file for file in files if file.is_file() and not any(map(file.resolve().is_relative_to, places)))


class Logs:
    """Reads what lies beyond some marks, and makes new ones."""

    def __init__(self, marks: Sequence[Mark], ours: Collection[Path]) -> None:
        self._ours, self._earlier = ours, list(marks)
        self._made: list[Mark] = []
        self._by_file = _grouped((mark.file, mark) for mark in marks)
        self._by_first = _grouped((mark.first, mark) for mark in marks)

    @property
    def marks(self) -> list[Mark]:
        """Once all has been read."""
        present = {(mark.records, mark.chain) for mark in self._made}
        gone = [mark for mark in self._earlier if mark.records and (mark.records, mark.chain) not in present]
        return [*self._made, *gone[:_MOST_GONE]]

    def unread(self, source: Source, max_chars: int) -> Iterator[Record]:
        for path in log_files(source, self._ours):
            stat = path.stat()
            file = digest([stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
            if file in self._by_file:
                self._made += self._by_file[file]
            else:
                yield from self._of_file(replace(source, path=str(path)), file, max_chars)

    def _of_file(self, source: Source, file: str, max_chars: int) -> Iterator[Record]:
        records = _marked(source, file, max_chars)
        known, looked_at = self._known(records)
        if looked_at != known.records:
            records = itertools.islice(_marked(source, file, max_chars), known.records, None)
        last = usable = replace(known, file=file)
        for record, last in records:
            usable = usable if isinstance(record.value, BadRecord) else last
            yield record
        # A broken last line may be half written, so the place before it is marked too. Broken lines all look alike,
        # so a file of nothing else is not known again once it is touched.
        for mark in dict.fromkeys([usable, last] if usable.records else [Mark(file)]):
            self._made.append(mark)
            self._by_first.setdefault(mark.first, []).append(mark)  # Its copy may come next.

    def _known(self, records: Iterator[tuple[Record, Mark]]) -> tuple[Mark, int]:
        """The furthest of our marks that these records begin with, and how many it took from them to tell."""
        known, place, chains = Mark(""), Mark(""), dict[int, set[str]]()
        for _, place in records:
            if place.records == 1:
                marks = self._by_first.get(place.first, [])
                chains = {count: set(found) for count, found in _grouped((m.records, m.chain) for m in marks).items()}
            if place.chain in chains.pop(place.records, ()):
                known = place
            if not chains:
                break
        return known, place.records


def _marked(source: Source, file: str, max_chars: int) -> Iterator[tuple[Record, Mark]]:
    """Each record, with the mark that ends at it."""
    chain, first = hashlib.sha256(), ""
    for count, record in enumerate(_records(source, max_chars), 1):
        chain.update(b"broken" if isinstance(record.value, BadRecord) else ascii(record.value).encode())
        so_far = chain.hexdigest()[:16]
        first = first or so_far
        yield record, Mark(file, first, count, so_far)


def _records(source: Source, max_chars: int) -> Iterator[Record]:
    """What can't be read of a file is one broken record, so that the other files still count."""
    try:
        yield from read_records(source, max_chars)
    except UserError as error:
        yield Record(f"the rest of {source.path}", BadRecord(str(error).removesuffix(".")))


def _grouped[K, V](pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
