"""Finds the log records that no refresh has read yet, and those that are due to be read again.

A log is identified by its records, and not by its name, so it may grow, be renamed, be compressed or vanish.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.data.config import Source
from megatron_ext.data.reading.omissions import listed
from megatron_ext.data.reading.records import BadRecord, PlainLine, Record, read_file
from megatron_ext.errors import UserError
from megatron_ext.files import digest
from megatron_ext.refresh.log_files import log_files
from megatron_ext.refresh.marks import Fate, Mark, marked

logger = logging.getLogger(__name__)

_MOST_GONE = 256
"""The most marks to keep for files that are gone, in case they come back."""
_MOST_LISTINGS = 3
"""The most times that a folder is listed. It is listed again if a file is rotated while it is being read."""


@dataclass
class _Reading:
    """The state of one file while it is read."""

    path: Path
    known: Mark
    """The furthest earlier mark that matches the start of the file."""
    original: "_Reading | None"
    """The reading that made that mark, if this file is a copy of one that was just read."""
    earlier_fates: bytes
    fates: bytearray = field(default_factory=bytearray)
    marks: list[Mark] = field(default_factory=list)

    def final_fates(self) -> bytes:
        if self.original is None:
            return bytes(self.fates)
        return self.original.final_fates()[: self.known.records] + self.fates[self.known.records :]


class Logs:
    """Reads the records after the given marks, and makes new marks.

    A record counts as done unless the caller puts it back.
    """

    def __init__(self, marks: Sequence[Mark], ours: Collection[Path], rules: str = "") -> None:
        """`rules` is a digest of the settings by which the caller leaves records out."""
        self._ours, self._earlier, self._rules = ours, list(marks), rules
        self._by_file, self._by_first = defaultdict(list), defaultdict(list)
        for mark in marks:
            self._by_file[mark.file].append(mark)
            self._by_first[mark.first].append(mark)
        self._untouched: list[Mark] = []
        self._readings: list[_Reading] = []
        self._made_by: dict[int, _Reading] = {}
        self._met: set[str] = set()
        self._skipped: dict[Path, str] = {}
        self.unreadable: dict[Path, str] = {}
        """The files and folders that couldn't be read, each with its error. They are not marked as read to the end."""
        self.sizes: dict[Path, int] = {}
        """The size of each file that was read to its end, from just before it was read."""
        self.plain_lines: dict[Path, int] = defaultdict(int)

    @property
    def marks(self) -> list[Mark]:
        """The new marks. They are complete only after every record has been read and sorted."""
        made = [mark.with_fates(one.final_fates(), self._rules) for one in self._readings for mark in one.marks]
        made += self._untouched
        places, files = {(mark.records, mark.chain) for mark in made}, {mark.file for mark in made} - {""}
        gone = [m for m in self._earlier if m.records and (m.records, m.chain) not in places and m.file not in files]
        return [*made, *(gone if self.unreadable else gone[:_MOST_GONE])]

    def unread(self, source: Source, max_chars: int) -> Iterator[Record]:
        for _ in range(_MOST_LISTINGS):
            found, is_rotated = log_files(source, self._ours), False
            self.unreadable |= found.unreadable
            self._skipped |= {path: why for why, paths in found.skipped.items() for path in paths}
            for path in found.files:
                try:
                    yield from self._unread_in_file(path, source, max_chars)
                except FileNotFoundError:
                    is_rotated = True
                except OSError as error:
                    self.unreadable[path] = str(error.strerror)
            if not is_rotated:
                return

    def is_retry(self, record: Record) -> bool:
        """Returns whether an earlier refresh has already counted this whole record."""
        return all(place < self._readings[file].known.records for file, place in record.origins)

    def put_back(self, record: Record, fate: Fate | None = None) -> None:
        """Marks the record to be read again. Without a `fate`, it keeps the one that it had."""
        for file, place in record.origins:
            reading = self._readings[file]
            reading.fates[place] = max(reading.fates[place], fate or reading.earlier_fates[place])

    def if_left_out(self) -> Iterator[tuple[Path, list[Mark]]]:
        """Yields each file that was opened, with the marks that it would have if everything just read from it were left
        out.
        """
        for reading in self._readings:
            due, fates = reading.known.due(self._rules), bytearray(reading.final_fates())
            for place, fate in enumerate(fates):
                if place >= reading.known.records or reading.earlier_fates[place] in due:
                    fates[place] = max(fate, Fate.LEFT_OUT)
            yield reading.path, [mark.with_fates(bytes(fates), self._rules) for mark in reading.marks]

    def log_omissions(self) -> None:
        """Logs each file that was skipped, couldn't be read, or had lines of plain text."""
        for why in dict.fromkeys(self._skipped.values()):
            logger.warning("Skipped %s (%s).", listed([path for path, its in self._skipped.items() if its == why]), why)
        if self.plain_lines:
            counted = [f"{path} ({count:,})" for path, count in self.plain_lines.items()]
            logger.info("Passed over lines of plain text in %s.", listed(counted))
        if self.unreadable:
            logger.warning("%s", self.describe_unreadable())

    def describe_unreadable(self) -> str:
        failures = listed([f"{path} ({error})" for path, error in self.unreadable.items()])
        return f"Could not read {failures}. The same command tries again."

    def _unread_in_file(self, path: Path, source: Source, max_chars: int) -> Iterator[Record]:
        """Yields a file's unread records. Raises `FileNotFoundError` if the file is rotated away meanwhile."""
        stat = path.stat()
        file = digest([stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        if file in self._met:
            return
        self._met.add(file)
        if (marks := self._by_file[file]) and all(mark.is_up_to_date(self._rules) for mark in marks):
            self._untouched += marks
            self.sizes[path] = stat.st_size
            return
        known = self._known(path, source, max_chars)
        reading = _Reading(
            path, known, self._made_by.get(id(known)), known.fates.ljust(known.records, bytes([Fate.DONE]))
        )
        self._readings.append(reading)
        try:
            yield from self._beyond(reading, _records(path, source, max_chars), max_chars)
            reading.marks = [replace(mark, file=file) for mark in reading.marks] or [Mark(file)]
            self.sizes[path] = stat.st_size
        finally:
            for mark in reading.marks:  # A copy of the file may come next.
                self._by_first[mark.first].insert(0, mark)
                self._made_by[id(mark)] = reading

    def _beyond(self, reading: _Reading, records: Iterator[Record], max_chars: int) -> Iterator[Record]:
        """Yields the records after the known ones, and those that are due again.

        It updates the file's marks as it goes.
        """
        number, known = len(self._readings) - 1, reading.known
        due = set() if reading.original else known.due(self._rules)
        usable = None
        for place, (record, mark) in enumerate(marked(records, max_chars)):
            if mark.records == known.records and known.max_chars in (0, max_chars) and mark.chain != known.chain:
                raise FileNotFoundError  # Another file has taken its name.
            # A broken last line may be half written, so the position before it is marked too. Broken lines all hash
            # alike, so a file with nothing else is not recognised once it is touched.
            usable = usable if isinstance(record.value, BadRecord) else mark
            if usable and mark.records >= known.records:
                reading.marks = [mark] if usable is mark else [usable, mark]
            is_due = place >= known.records or reading.earlier_fates[place] in due
            reading.fates.append(Fate.DONE if is_due else reading.earlier_fates[place])
            if is_due and isinstance(record.value, PlainLine):
                self.plain_lines[reading.path] += 1
            elif is_due:
                yield replace(record, origins=((number, place),))
        if len(reading.fates) < known.records:
            raise FileNotFoundError

    def _known(self, path: Path, source: Source, max_chars: int) -> Mark:
        """Returns the furthest mark that matches the start of the file. Among equal marks, the latest wins."""
        known = Mark("")
        for limit in [max_chars, *{mark.max_chars for mark in self._earlier} - {0, max_chars}]:
            candidates: dict[int, dict[str, Mark]] = defaultdict(dict)
            for _, place in marked(_records(path, source, limit), limit):
                for mark in self._by_first[place.first] if place.records == 1 else []:
                    candidates[mark.records].setdefault(mark.chain, mark)
                found = candidates.pop(place.records, {}).get(place.chain)
                if found and found.records > known.records:
                    known = found
                if not candidates:
                    break
        return known


def _records(path: Path, source: Source, max_chars: int) -> Iterator[Record]:
    """Yields a file's records. A damaged remainder becomes one broken record, so that the earlier ones still count.

    Errors of the operating system are raised.
    """
    try:
        yield from read_file(path, source.fields, max_chars)
    except UserError as error:
        if isinstance(error.__cause__, OSError) and error.__cause__.errno:
            raise error.__cause__ from None
        yield Record(f"the rest of {path}", BadRecord(str(error).removesuffix(".")))
