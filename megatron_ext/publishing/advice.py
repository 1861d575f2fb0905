"""Says whether to serve a draft, and with how many draft tokens at each load."""

import itertools
import json
import math
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from megatron_ext.publishing.launch_lines import Schedule

_SHOWN_LOADS = (1, 8, 32, 128)


@dataclass(frozen=True)
class Gain:
    """What a draft gains at one load."""

    concurrency: int
    count: int | None
    """The number of draft tokens to serve, or None if no number is worth it."""
    speed_up: float
    found: Literal["estimated", "measured"]
    hardware: str
    device_type: str = ""
    plain_device_s: float = 0.0
    """The seconds of all the server's devices for one answer token, with no draft. It is 0 if unknown."""

    @property
    def conditions(self) -> str:
        requests = "1 request" if self.concurrency == 1 else f"{self.concurrency} requests"
        return f"with {requests} in flight on {self.hardware}"

    @property
    def saved_device_s(self) -> float:
        return self.plain_device_s * (1 - 1 / self.speed_up) if self.count else 0.0


@dataclass(frozen=True)
class Free:
    """A way to speculate that needs no training, and its estimated speed-up."""

    title: str
    speed_up: float
    settings: dict[str, Any]
    """vLLM's `--speculative-config` for it."""
    drafts_gain: Gain
    """The draft's estimate under the same assumptions."""

    @property
    def wins(self) -> bool:
        return self.speed_up >= self.drafts_gain.speed_up

    @property
    def flag(self) -> str:
        return shlex.join(["--speculative-config", json.dumps(self.settings)])

    def __str__(self) -> str:
        both = f"an estimated {self.speed_up:.2f}x against the draft's {self.drafts_gain.speed_up:.2f}x"
        if not self.wins:
            return f"{self.title} needs no training, but is slower: {both}."
        return f"{self.title} needs no training, and this draft doesn't beat it: {both}, {self.drafts_gain.conditions}."


@dataclass(frozen=True)
class Advice:
    """A draft's gains by rising load, and what follows from them for a server with `concurrency` requests in flight."""

    gains: tuple[Gain, ...]
    concurrency: int
    free: Free | None = None
    """The best that the user could have without the draft, if anything gains."""

    @property
    def beaten_by(self) -> Free | None:
        return self.free if self.free and self.free.wins else None

    @property
    def gain(self) -> Gain:
        """The gain at the load that is nearest to the user's, by ratio."""
        return min(self.gains, key=lambda gain: abs(math.log(gain.concurrency / self.concurrency)))

    @property
    def recommends(self) -> bool:
        return bool(self.gain.count and not self.beaten_by)

    @property
    def shown(self) -> list[Gain]:
        """The gains to put in a table."""
        loads = (*_SHOWN_LOADS, self.gain.concurrency)
        return [gain for gain in self.gains if gain.found == "measured" or gain.concurrency in loads]

    @property
    def most_draft_tokens(self) -> int:
        return max(gain.count or 0 for gain in self.gains)

    @property
    def schedule(self) -> Schedule:
        """The draft tokens for each range of loads. A gain stands for the loads down to the one before it."""
        schedule, first = [], 1
        for count, gains in itertools.groupby(self.gains, lambda gain: gain.count or 0):
            *_, last = gains
            schedule.append((first, last.concurrency, count))
            first = last.concurrency + 1
        return schedule

    def sentences(self) -> list[str]:
        """Returns the reasons for or against serving the draft, the weightiest first."""
        gain = self.gain
        said = [str(self.beaten_by)] if self.beaten_by else []
        if not gain.count:
            said.append(f"No number of draft tokens is {gain.found} to gain {gain.conditions}.")
        elif not self.beaten_by or gain.found == "measured":
            said.append(f"A chain of {gain.count} is {gain.found} to give {gain.speed_up:.2f}x {gain.conditions}.")
        return [*said, *self.limit(), *([str(self.free)] if self.free and not self.beaten_by else [])]

    def limit(self) -> list[str]:
        """Returns a sentence on the load at which the draft stops paying, unless it never pays or one load is known."""
        paying = [place for place, gain in enumerate(self.gains) if gain.count]
        if not paying or len(self.gains) == 1:
            return []
        last, *later = self.gains[paying[-1] :]
        if not later:
            return [f"The draft is {last.found} to still gain with {last.concurrency} requests."]
        when = "at" if later[0].concurrency == last.concurrency + 1 else f"between {last.concurrency} and"
        return [f"The draft is {later[0].found} to stop paying {when} {later[0].concurrency} requests."]
