"""Records which log each new call came from, so that another model's log can be removed while the others stay."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from megatron_ext.files import read_json, staging, write_json
from megatron_ext.refresh.ledger import Attempt
from megatron_ext.refresh.marks import Mark
from megatron_ext.refresh.samples import Sample

CHECKED, INHERITED = -1, -2
"""The origins of calls that an earlier attempt read: `CHECKED` if it verified them as the target's, or else
`INHERITED`.
"""
_FILE = "origins.json"
_ANSWERED = (Sample("new", "answers"), Sample("new", "held_out"))


@dataclass
class Origins:
    """The log that each new call came from, as an index into `names` and `marks`, or `CHECKED` or `INHERITED`."""

    lines: dict[str, list[int]]
    """The origin of each line in each new sample."""
    names: list[str] = field(default_factory=list)
    marks: list[list[Mark]] = field(default_factory=list)
    """The marks that each log gets if it is left out."""

    @classmethod
    def read(cls, text: Path, attempt: Attempt) -> Self:
        if not (text / _FILE).exists():  # An earlier release started this attempt.
            return cls({str(sample): [INHERITED] * attempt.counts[str(sample)] for sample in _ANSWERED})
        stored = read_json(text / _FILE)
        return cls(stored["lines"], stored["names"], [[Mark(**mark) for mark in marks] for marks in stored["marks"]])

    def write(self, text: Path) -> None:
        write_json(text / _FILE, asdict(self))

    def name(self, origin: int) -> str:
        return self.names[origin] if origin >= 0 else "the logs of the unfinished refresh"

    def leave_out(self, foreign: Collection[int], text: Path, attempt: Attempt) -> None:
        """Takes those logs' answers out of the samples. The logs are read again if the settings change."""
        for sample in _ANSWERED:
            origins, path = self.lines[str(sample)], sample.path(text)
            with staging(path) as staged, path.open("rb") as lines, staged.open("wb") as kept:
                kept.writelines(line for line, origin in zip(lines, origins, strict=True) if origin not in foreign)
            count = sum(origin in foreign for origin in origins)
            attempt.counts[str(sample)] -= count
            attempt.counts["foreign"] = attempt.counts.get("foreign", 0) + count
        put_back = {mark.chain: mark for origin in foreign if origin >= 0 for mark in self.marks[origin]}
        attempt.after.marks = [
            mark.with_fates(put_back[mark.chain].fates, mark.rules) if mark.chain in put_back else mark
            for mark in attempt.after.marks
        ]
