"""The ledger, `refresh.json`, which holds a home's state. Writing it commits each step of a refresh."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from megatron_ext.files import read_sealed, require_version, write_sealed
from megatron_ext.refresh.marks import Mark

FORMAT_VERSION = 2
_QUOTES_OF_VERSION_1 = {
    "records are broken, beginning with .*": "records are broken",
    "their answers are by .*": "their answers are by other models",
}
_AN_EARLIER_TARGET = "earlier"

type Outcome = dict[str, Any]
"""One entry of the history. docs/refresh.md lists its fields."""


@dataclass
class Memory:
    """The facts about the logs and the target that are carried from one attempt to the next."""

    marks: list[Mark] = field(default_factory=list)
    target_digest: str = ""
    models: list[str] = field(default_factory=list)
    """The target's names in the logs."""
    most_new: dict[str, int] = field(default_factory=dict)
    """The most new calls of each kind that one attempt has had. At most that many old calls are kept."""

    def is_of_another_target(self, target_digest: str) -> bool:
        """Returns whether this was recorded for a different target. That is never so in a new home."""
        return self.target_digest not in ("", target_digest)

    @classmethod
    def stored(cls, fields: dict[str, Any]) -> Self:
        values: dict[str, Any] = fields | {"marks": [Mark(**mark) for mark in fields["marks"]]}
        return cls(**values)


@dataclass
class Attempt:
    """One attempt to train a better draft."""

    number: int
    served: int | None
    """The version that the attempt starts from, and has to beat."""
    settings: str
    reading: str
    """The digest of those `settings` that decide how the logs are read."""
    target: str
    """The `target_sign`, which changes when the target may have changed."""
    before: Memory
    after: Memory
    counts: dict[str, int] = field(default_factory=dict)
    """The number of calls in each sample, and the counts of what was left out of the logs."""
    state: Literal["training", "failed", "decided", "closed"] = "training"
    obstacle: Literal["bad_logs", "too_few"] | None = None
    cause: str | None = None
    """A description of the `obstacle` to training."""
    is_promoted: bool = False
    scratch: list[str] = field(default_factory=list)
    """The attempt's scratch folders outside the home."""
    meaning: str = ""
    """The digest of the settings that decide which call a record gives."""
    answering: str = ""
    """The digest of the settings by which the target answers its prompts."""
    is_checked: bool = False
    """True if the attempt's new answers were verified as the target's."""

    def refuse(self, obstacle: Literal["bad_logs", "too_few"], cause: str) -> None:
        """Records why the attempt can't train. Bad logs count as read, but nothing else is remembered from them."""
        self.obstacle, self.cause = obstacle, cause
        if obstacle == "bad_logs":
            self.after.models = [] if self.has_new_target else self.before.models
            self.after.most_new = self.before.most_new

    @property
    def has_new_target(self) -> bool:
        return self.before.is_of_another_target(self.after.target_digest)

    @property
    def present_target(self) -> str:
        """The digest of the current target.

        A new target that didn't write the logs may have been named by mistake, so the earlier one then counts.
        """
        is_doubtful = self.has_new_target and self.obstacle == "bad_logs"
        return (self.before if is_doubtful else self.after).target_digest


@dataclass
class Ledger:
    """The history, and the latest attempt."""

    versions: int = 0
    """The number of versions made so far."""
    history: list[Outcome] = field(default_factory=list)
    attempt: Attempt | None = None
    start: list[str] = field(default_factory=list)
    """The digests of the `draft.path` that became version 1, as it was given and as an absolute path."""
    version: int = FORMAT_VERSION
    """The format version of the file that this was read from."""

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_sealed(path)
        require_version(stored["version"], FORMAT_VERSION, path)
        if attempt := stored["attempt"]:
            stored["attempt"] = Attempt(**attempt | {key: Memory.stored(attempt[key]) for key in ("before", "after")})
        ledger = cls(**stored)
        if ledger.version == 1:
            ledger._upgrade()
        return ledger

    def write(self, path: Path) -> None:
        write_sealed(path, asdict(self) | {"version": FORMAT_VERSION})

    def is_for_an_earlier_target(self, version: int | None) -> bool:
        """Returns whether the target has changed since that version was made."""
        made = (one for one in self.history if one["served"] == version and one["outcome"] in ("promoted", "adopted"))
        made_for = next((outcome["target_digest"] for outcome in made), None)
        return bool(made_for and self.attempt and made_for != self.attempt.present_target)

    def _upgrade(self) -> None:
        """Upgrades from version 1, which quoted records in its causes, and didn't record each version's target."""
        for outcome in self.history:
            outcome |= {"cause": _without_quotes(outcome["cause"]), "target_digest": None}
        if not (attempt := self.attempt):
            return
        attempt.cause = _without_quotes(attempt.cause)
        # The only trace of a change of target in the history is that all the old calls were answered again.
        changes = [n for n, one in enumerate(self.history) if one["calls"] and _answers_old_calls_anew(one["calls"])]
        if attempt.has_new_target and attempt.obstacle != "bad_logs":
            tried = [n for n, one in enumerate(self.history) if one["calls"]]
            changes.append(tried[-1] if attempt.is_promoted else len(self.history))
        for number, outcome in enumerate(self.history):
            if outcome["outcome"] in ("promoted", "adopted"):
                is_earlier = number < max(changes, default=0)
                outcome["target_digest"] = _AN_EARLIER_TARGET if is_earlier else attempt.present_target


def _answers_old_calls_anew(calls: dict[str, int]) -> bool:
    return bool(calls["old_prompts"]) and not calls["old_answers"]


def _without_quotes(cause: str | None) -> str | None:
    for quoting, plain in _QUOTES_OF_VERSION_1.items():
        cause = cause and re.sub(quoting, plain, cause, flags=re.DOTALL)
    return cause
