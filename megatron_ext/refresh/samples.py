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
"""The length limit for a sample's records, in characters. The user's limit was applied when the logs were read."""
_ANY_IMAGE = ImageRules(max_bytes=sys.maxsize, max_pixels=sys.maxsize)

type Age = Literal["new", "old"]
type Kind = Literal["answers", "prompts", "held_out"]
"""The use of a call: trained on as logged (`answers`), answered by the target first (`prompts`), or only evaluated on.
"""
KINDS: tuple[Kind, ...] = ("answers", "prompts", "held_out")


class Sample(NamedTuple):
    """Identifies one of an attempt's sample files."""

    age: Age
    kind: Kind

    def __str__(self) -> str:
        return f"{self.age}_{self.kind}"

    def path(self, folder: Path) -> Path:
        return folder / f"{self}.jsonl"


SAMPLES = [Sample(age, kind) for age in ("new", "old") for kind in KINDS]
GENERATED = "generated.jsonl"
"""The file of the target's answers to an attempt's prompts."""


def is_intact(folder: Path, counts: Mapping[str, int]) -> bool:
    """Returns whether the samples have all their lines, which they don't if the user has purged any."""
    return all(_count_lines(sample.path(folder)) == counts[str(sample)] for sample in SAMPLES)


def _count_lines(path: Path) -> int | None:
    if not path.exists():
        return None
    with path.open("rb") as lines:
        return sum(1 for line in lines if line.strip())


def read_calls(path: Path) -> Iterator[Call]:
    """Yields the calls in a sample file, or nothing if the file has been purged."""
    cut = 0
    for record in read_records(Source(str(path)), LONGEST_RECORD) if path.exists() else []:
        try:
            yield read_call(record, set(), _ANY_IMAGE, None)
        except CutText:  # An earlier release accepted such calls.
            cut += 1
        except BadRecord as error:
            raise UserError(f"{record.where}: {error}. Delete that line.") from error
    if cut:
        logger.warning("Left out %d calls of %s, whose text a logger had cut or blanked.", cut, path)


class Sampler:
    """Samples calls by keeping those with the lowest hashes.

    This is a fair sample in any order, and a sample of such samples is a fair one of all the weeks. The calls are held
    in a temporary file, which SQLite removes even if the process is killed.
    """

    def __init__(self, limits: Mapping[Sample, int], split: Split) -> None:
        self._limits, self._split, self._added = limits, split, Counter[Sample]()
        self._table = sqlite3.connect("")
        self._table.execute("create table calls (sample text, rank text, line text, origin int, unique (sample, rank))")

    def add(self, sample: Sample, call: Call, origin: int = 0) -> None:
        """Adds a call to a sample. A duplicate is ignored."""
        line = json.dumps(record_of(call.conversation) | {"temperature": call.temperature})
        # Training samples keep whole conversations, whose calls share the target's work. The gate gains more from a few
        # calls of each of many conversations.
        rank = digest(line)
        if sample.kind != "held_out":
            rank = digest(self._split.key(beginnings_of(call.conversation))) + rank
        self._table.execute("insert or ignore into calls values (?, ?, ?, ?)", [str(sample), rank, line, origin])
        self._added[sample] += 1
        if self._added[sample] % (self._limits[sample] + 1) == 0:
            self.keep(sample, self._limits[sample])

    def keep(self, sample: Sample, most: int) -> int:
        """Keeps at most `most` calls, and no more than the sample's limit. Returns how many are left."""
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
        """Returns the origin of each line that `write` writes."""
        origins = self._table.execute("select origin from calls where sample = ? order by rank", [str(sample)])
        return [origin for (origin,) in origins]

    def close(self) -> None:
        self._table.close()
