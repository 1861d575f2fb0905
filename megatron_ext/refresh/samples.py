"""The calls that a home keeps: bounded samples of the logs, as JSON Lines."""

import json
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from megatron_ext.data.config import ImageRules, Source
from megatron_ext.data.reading.calls import Call, read_call
from megatron_ext.data.reading.records import BadRecord, read_records
from megatron_ext.data.reading.shapes import record_of
from megatron_ext.errors import UserError
from megatron_ext.files import digest

LONGEST_RECORD = 1 << 30
"""In characters. The logs' own limit was applied when they were read."""
_ANY_IMAGE = ImageRules(max_bytes=sys.maxsize, max_pixels=sys.maxsize)

type Kind = Literal["answers", "prompts", "held_out"]
"""Trained on as they are; answered by the target first; or only ever judged on."""
KINDS: tuple[Kind, ...] = ("answers", "prompts", "held_out")


class Sample(NamedTuple):
    """One file of an attempt."""

    age: Literal["new", "old"]
    kind: Kind

    def __str__(self) -> str:
        return f"{self.age}_{self.kind}"

    def path(self, folder: Path) -> Path:
        return folder / f"{self}.jsonl"


SAMPLES = [Sample(age, kind) for age in ("new", "old") for kind in KINDS]
GENERATED = "generated.jsonl"
"""The target's answers to an attempt's prompts."""


def has_samples(folder: Path) -> bool:
    """False once they have been purged."""
    return Sample("new", "answers").path(folder).exists()


def read_calls(path: Path) -> Iterator[Call]:
    """None, if the file has been purged."""
    for record in read_records(Source(str(path)), LONGEST_RECORD) if path.exists() else []:
        try:
            yield read_call(record, set(), _ANY_IMAGE, None)
        except BadRecord as error:
            raise UserError(f"{record.where}: {error}. Delete that line.") from error


class Sampler:
    """Keeps, of each sample's calls, those with the lowest hashes.

    That is a fair sample whatever the order, and a sample of samples is a fair one of all the weeks. The calls wait
    in a temporary file, which SQLite removes even if the process is killed.
    """

    def __init__(self, limits: Mapping[Sample, int]) -> None:
        self._limits, self._added = limits, Counter[Sample]()
        self._table = sqlite3.connect("")
        self._table.execute("create table calls (sample text, rank text, line text, unique (sample, rank))")

    def add(self, sample: Sample, call: Call) -> None:
        """A call that is there already counts once."""
        line = json.dumps(record_of(call.conversation) | {"temperature": call.temperature})
        # Whole conversations share the target's work. The gate gains more from a few calls each of many.
        rank = digest(line) if sample.kind == "held_out" else call.chat_id + digest(line)
        self._table.execute("insert or ignore into calls values (?, ?, ?)", [str(sample), rank, line])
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

    def close(self) -> None:
        self._table.close()
