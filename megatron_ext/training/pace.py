"""Fits the number of steps to a deadline."""

import time
from dataclasses import asdict, dataclass
from typing import Any, Self

from megatron_ext.training.checkpoint import Checkpoint

_KEY = "budget"


@dataclass(frozen=True)
class Spent:
    """What a checkpoint records of its run's time limit."""

    seconds: float
    """The time that all calls took up to this checkpoint."""
    most_steps: int | None
    """The limit that `train.epochs` and `train.max_steps` set."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, budget_s: float) -> Self:
        manifest = checkpoint.manifest
        if _KEY in manifest:
            return cls(**manifest[_KEY])
        # An earlier release stored only its plan, so the share of the steps stands for the share of the time.
        planned = manifest["position"].get("last_step") or manifest["settings"]["train.max_steps"]
        return cls(budget_s * checkpoint.step / planned, planned)


class Pace:
    """Times the steps, with their logging and saving, and says how many more there is time for."""

    def __init__(self, started: float, deadline: float, most_steps: int | None) -> None:
        """Both times are by `time.monotonic()`. The run never goes past step `most_steps`."""
        self._started, self._deadline, self._most_steps = started, deadline, most_steps
        self._ends: list[float] = []

    def last_step(self, step: int, planned: int) -> int:
        """Call it once after each `step` before the `planned` last one. The answer is always a later step."""
        self._ends.append(now := time.monotonic())
        # The first step also compiles and allocates, and the machine's speed may drift. So the later half counts.
        recent = len(self._ends) // 2
        if not recent:
            return planned if now < self._deadline else step + 1
        seconds = (now - self._ends[-1 - recent]) / recent
        fitting = step + max(int((self._deadline - now) / seconds), 1)
        return min(fitting, self._most_steps or fitting)

    def for_manifest(self) -> dict[str, Any]:
        return {_KEY: asdict(Spent(time.monotonic() - self._started, self._most_steps))}
