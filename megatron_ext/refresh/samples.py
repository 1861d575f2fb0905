"""The calls that a home keeps: bounded samples of the logs, as JSON Lines."""

import json
import logging
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from megatron_ext.data.config import ImageRules, Source
from megatron_ext.data.corpus.split import Split, beginnings_of
from megatron_ext.data.reading.calls import Call, read_call
from megatron_ext.data.reading.messages import CutText
from megatron_ext.data.reading.records import BadRecord, read_records
from megatron_ext.data.reading.shapes import record_of
from megatron_ext.errors import UserError
from megatron_ext.files import digest

logger = logging.getLogger(__name__)

LONGEST_RECORD = 1 << 30
"""In characters. The logs' own limit was applied when they were read."""
_ANY_IMAGE = ImageRules(max_bytes=sys.maxsize, max_pixels=sys.maxsize)

type Age = Literal["new", "old"]
type Kind = Literal["answers", "prompts", "held_out"]
"""Trained on as they are; answered by the target first; or only ever judged on."""
KINDS: tuple[Kind, ...] = ("answers", "prompts", "held_out")


class Sample(NamedTuple):
    """One file of an attempt."""

    age: Age
    kind: Kind

    def __str__(self) -> str:
        return f"{self.age}_{self.kind}"

    def path(self, folder: Path) -> Path:
        return folder / f"{self}.jsonl"


SAMPLES = [Sample(age, kind) for age in ("new", "old") for kind in KINDS]
GENERATED = "generated.jsonl"
"""The target's answers to an attempt's prompts."""


def is_intact(folder: Path, counts: Mapping[str, int]) -> bool:
    """Tells whether the samples have all their lines. They don't once the user has purged any."""
    return all(_count_lines(sample.path(folder)) == counts[str(sample)] for sample in SAMPLES)


def _count_lines(path: Path) -> int | None:
    if not path.exists():
        return None
    with path.open("rb") as lines:
        return sum(1 for line in lines if line.strip())


def read_calls(path: Path) -> Iterator[Call]:
    """Gives none if the file has been purged."""
    cut = 0
    for record in read_records(Source(str(path)), LONGEST_RECORD) if path.exists() else []:
        try:
            yield read_call(record, set(), _ANY_IMAGE, None)
        except CutText:  # An earlier release took such calls.
            cut += 1
        except BadRecord as error:
            raise UserError(f"{record.where}: {error}. Delete that line.") from error
    if cut:
        logger.warning("Left out %d calls of %s, whose text a logger had cut or blanked.", cut, path)


class Sampler:
    """Keeps, of each sample's calls, those with the lowest hashes.

    That is a fair sample whatever the order, and a sample of samples is a fair one of all the weeks. The calls wait
    in a temporary file, which SQLite removes even if the process is killed.
    """

    def __init__(self, limits: Mapping[Sample, int], split: Split) -> None:
        self._limits, self._split, self._added = limits, split, Counter[Sample]()
        self._table = sqlite3.connect("")
        self._table.execute("create table calls (sample text, rank text, line text, origin int, unique (sample, rank))")

    def add(self, sample: Sample, call: Call, origin: int = 0) -> None:
        """A call that is there already counts once."""
        line = json.dumps(record_of(call.conversation) | {"temperature": call.temperature})
        # Whole conversations share the target's work. The gate gains more from a few calls each of many.
        rank = digest(line)
        if sample.kind != "held_out":
            rank = digest(self._split.key(beginnings_of(call.conversation))) + rank
        self._table.execute("insert or ignore into calls values (?, ?, ?, ?)", [str(sample), rank, line, origin])
        self._added[sample] += 1
        if self._added[sample] % (self._limits[sample] + 1) == 0:
            self.keep(sample, self._limits[sample])

    def keep(self, sample: Sample, most: int) -> int:
        """Drops all but `most`, or the sample's limit, and returns how many are left."""
        ranked = "select rowid from calls where sample = ? order by rank limit -1 offset ?"
        self._table.execute(
            f"delete from calls where rowid in ({ranked})", [str(sample), min(most, self._limits[sample])]
        )
        return self._table.execute("select count(*) from calls where sample = ?", [str(sample)]).fetchone()[0]

    def write(self, sample: Sample, folder: Path) -> None:
        lines = self._table.execute("select line from calls where sample = ? order by rank", [str(sample)])
        with sample.path(folder).open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for (line,) in lines)

    def origins(self, sample: Sample) -> list[int]:
        """Gives the origin of each line that `write` writes."""
        origins = self._table.execute("select origin from calls where sample = ? order by rank", [str(sample)])
        return [origin for (origin,) in origins]

    def close(self) -> None:
        self._table.close()
