"""Records how far a log was read, and which of its records are to be read again."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from megatron_ext.data.reading.records import BadRecord, Record


class Fate(IntEnum):
    """What became of a record that was read."""

    DONE = 0
    LEFT_OUT = 1
    """It is read again when a setting changes that may have left it out."""
    WAITING = 2
    """It lacks an image or the other half of its batch, and every refresh looks at it again."""


@dataclass(frozen=True)
class Mark:
    """How far a file was read. It holds none of its text."""

    file: str
    """Changes whenever the file is touched. It is empty if the file was not read to its end."""
    first: str = ""
    """A digest of its first record."""
    records: int = 0
    chain: str = ""
    """A digest of all those records."""
    max_chars: int = 0
    """A longer record counts as broken in the `chain`. Version 1 of the ledger didn't store it."""
    rules: str = ""
    """A digest of the settings by which the records were judged."""
    packed_fates: str = ""

    @property
    def fates(self) -> bytes:
        """Has each record's `Fate`, but may stop where all that follow are done."""
        return zlib.decompress(base64.b64decode(self.packed_fates)) if self.packed_fates else b""

    def with_fates(self, fates: bytes, rules: str) -> "Mark":
        fates = fates[: self.records].rstrip(bytes([Fate.DONE]))
        return replace(self, rules=rules, packed_fates=base64.b64encode(zlib.compress(fates)).decode() if fates else "")

    def due(self, rules: str) -> set[Fate]:
        """Gives the fates whose records are read again under these `rules`."""
        return {Fate.WAITING} if rules == self.rules else {Fate.WAITING, Fate.LEFT_OUT}

    def is_settled(self, rules: str) -> bool:
        """Tells whether an untouched file needn't be opened."""
        return self.due(rules).isdisjoint(self.fates) and (bool(self.records) or rules == self.rules)


def marked(records: Iterable[Record], max_chars: int) -> Iterator[tuple[Record, Mark]]:
    """Gives each of a file's records with the mark that ends at it."""
    chain, first = hashlib.sha256(), ""
    for count, record in enumerate(records, 1):
        chain.update(b"broken" if isinstance(record.value, BadRecord) else ascii(record.value).encode())
        so_far = chain.hexdigest()[:16]
        first = first or so_far
        yield record, Mark("", first, count, so_far, max_chars)
