"""Fits the number of steps to a deadline."""

import time


class Pace:
    """Times the steps, with their logging and saving, and says how many more there is time for."""

    def __init__(self, deadline: float, most_steps: int | None) -> None:
        """`deadline` is by `time.monotonic()`. The run never goes past step `most_steps`."""
        self._deadline, self._most_steps = deadline, most_steps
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
