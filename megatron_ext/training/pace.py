"""Fits the number of steps to a deadline."""

import time
from dataclasses import asdict, dataclass
from typing import Any, Self

from megatron_ext.training.checkpoint import Checkpoint

_KEY = "budget"


@dataclass(frozen=True)
class Spent:
    """The part of a checkpoint that records how much of the run's time limit is used."""

    seconds: float
    """The time spent up to this checkpoint, summed over all resumes."""
    most_steps: int | None
    """The step limit from `train.epochs` and `train.max_steps`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, budget_s: float) -> Self:
        manifest = checkpoint.manifest
        if _KEY in manifest:
            return cls(**manifest[_KEY])
        # An earlier release stored only the planned steps, so the fraction of steps done estimates the time spent.
        planned = manifest["position"].get("last_step") or manifest["settings"]["train.max_steps"]
        return cls(budget_s * checkpoint.step / planned, planned)


class Pace:
    """Times the steps, including logging and saving, and estimates how many more fit before the deadline."""

    def __init__(self, started: float, deadline: float, most_steps: int | None) -> None:
        """Both times are `time.monotonic()` values. The run never goes past step `most_steps`."""
        self._started, self._deadline, self._most_steps = started, deadline, most_steps
        self._ends: list[float] = []

    def last_step(self, step: int, planned: int) -> int:
        """Returns the last step that fits the deadline, which is always later than `step`.

        Call it once after each step before the `planned` last one.
        """
        self._ends.append(now := time.monotonic())
        # Only the later half of the steps counts, because the first step also compiles and allocates, and the machine's
        # speed may drift.
        recent = len(self._ends) // 2
        if not recent:
            return planned if now < self._deadline else step + 1
        seconds = (now - self._ends[-1 - recent]) / recent
        fitting = step + max(int((self._deadline - now) / seconds), 1)
        return min(fitting, self._most_steps or fitting)

    def for_manifest(self) -> dict[str, Any]:
        return {_KEY: asdict(Spent(time.monotonic() - self._started, self._most_steps))}
