"""Records how far a log was read, and which of its records are to be read again."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from megatron_ext.data.reading.records import BadRecord, Record


class Fate(IntEnum):
    """The state in which a record was left after it was read."""

    DONE = 0
    LEFT_OUT = 1
    """The record is read again when a setting changes that may have caused it to be left out."""
    WAITING = 2
    """The record lacks an image or the other half of its batch call, so every refresh looks at it again."""


@dataclass(frozen=True)
class Mark:
    """A record of how far a file was read. It holds none of the file's text."""

    file: str
    """A digest that changes whenever the file is touched. It is empty if the file was not read to its end."""
    first: str = ""
    """A digest of the file's first record."""
    records: int = 0
    chain: str = ""
    """A digest of all the records up to this mark."""
    max_chars: int = 0
    """The record length above which a record counts as broken in the `chain`.

    Version 1 of the ledger didn't store it.
    """
    rules: str = ""
    """A digest of the settings by which the records were judged."""
    packed_fates: str = ""

    @property
    def fates(self) -> bytes:
        """Each record's `Fate`. Trailing records that are done may be omitted."""
        return zlib.decompress(base64.b64decode(self.packed_fates)) if self.packed_fates else b""

    def with_fates(self, fates: bytes, rules: str) -> "Mark":
        fates = fates[: self.records].rstrip(bytes([Fate.DONE]))
        return replace(self, rules=rules, packed_fates=base64.b64encode(zlib.compress(fates)).decode() if fates else "")

    def due(self, rules: str) -> set[Fate]:
        """Returns the fates whose records are read again under these `rules`."""
        return {Fate.WAITING} if rules == self.rules else {Fate.WAITING, Fate.LEFT_OUT}

    def is_up_to_date(self, rules: str) -> bool:
        """Returns whether the file, if it is untouched, can be skipped without opening it."""
        return self.due(rules).isdisjoint(self.fates) and (bool(self.records) or rules == self.rules)


def marked(records: Iterable[Record], max_chars: int) -> Iterator[tuple[Record, Mark]]:
    """Yields each of a file's records with the mark that ends at it."""
    chain, first = hashlib.sha256(), ""
    for count, record in enumerate(records, 1):
        chain.update(b"broken" if isinstance(record.value, BadRecord) else ascii(record.value).encode())
        so_far = chain.hexdigest()[:16]
        first = first or so_far
        yield record, Mark("", first, count, so_far, max_chars)
