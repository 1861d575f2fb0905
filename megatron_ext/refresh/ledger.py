"""`refresh.json`: what a home remembers. Writing it is what commits each step of a refresh."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from megatron_ext.files import read_sealed, require_version, write_sealed
from megatron_ext.refresh.logs import Mark

FORMAT_VERSION = 1

type Outcome = dict[str, Any]
"""One entry of the history. docs/refresh.md lists its fields."""


@dataclass
class Memory:
    """What has been learned of the logs and the target."""

    marks: list[Mark] = field(default_factory=list)
    target_digest: str = ""
    models: list[str] = field(default_factory=list)
    """The target's names in the logs."""
    most_new: dict[str, int] = field(default_factory=dict)
    """For each kind of call, the most that one attempt has had. No more old ones than that are kept."""

    def is_of_another_target(self, target_digest: str) -> bool:
        """A new home's is of none."""
        return self.target_digest not in ("", target_digest)

    @classmethod
    def stored(cls, fields: dict[str, Any]) -> Self:
        values: dict[str, Any] = fields | {"marks": [Mark(**mark) for mark in fields["marks"]]}
        return cls(**values)


@dataclass
class Attempt:
    """One try at a better draft."""

    number: int
    served: int | None
    """The version that it starts from, and has to beat."""
    settings: str
    reading: str
    """The digest of those `settings` that decide how the logs are read."""
    target: str
    """Changes when the target may have."""
    before: Memory
    after: Memory
    counts: dict[str, int] = field(default_factory=dict)
    """The calls in each of its samples, and those of the logs that are `broken` or by `other_models`."""
    state: Literal["training", "failed", "decided", "closed"] = "training"
    obstacle: Literal["bad_logs", "too_few"] | None = None
    cause: str | None = None
    """The obstacle to training, in words."""
    is_promoted: bool = False
    scratch: list[str] = field(default_factory=list)
    """Its folders outside the home."""

    def refuse(self, obstacle: Literal["bad_logs", "too_few"], cause: str) -> None:
        """Bad logs count as read, and teach nothing else."""
        self.obstacle, self.cause = obstacle, cause
        if obstacle == "bad_logs":
            self.after.models = [] if self.has_new_target else self.before.models
            self.after.most_new = self.before.most_new

    @property
    def has_new_target(self) -> bool:
        return self.before.is_of_another_target(self.after.target_digest)


@dataclass
class Ledger:
    """The history, and the latest attempt."""

    versions: int = 0
    """How many there have been."""
    history: list[Outcome] = field(default_factory=list)
    attempt: Attempt | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_sealed(path)
        require_version(stored.pop("version"), FORMAT_VERSION, path)
        if attempt := stored["attempt"]:
            stored["attempt"] = Attempt(**attempt | {key: Memory.stored(attempt[key]) for key in ("before", "after")})
        return cls(**stored)

    def write(self, path: Path) -> None:
        write_sealed(path, {"version": FORMAT_VERSION, **asdict(self)})
