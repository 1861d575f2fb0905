"""Times each rank's sections, and names a rank that keeps the others waiting."""

import socket
import statistics
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

SLOW_DEVICE, MORE_WORK, SLOW_DATA = "a slow device", "more work", "slow data loading"
_LEAST_SHARE_LOST = 0.05


@dataclass(frozen=True)
class RankReport:
    """One rank's time and throughput in an interval."""

    rank: int
    host: str
    wall: float
    seconds: dict[str, float]
    """The seconds spent in each section. `waiting` is the time outside all of them."""
    flops: dict[str, float]

    @property
    def tflops(self) -> float:
        return sum(self.flops.values()) / self.wall / 1e12


@dataclass(frozen=True)
class Straggler:
    """A rank that is persistently busier than the others, and why."""

    rank: int
    host: str
    cause: str
    busy: float
    others_busy: float

    def __str__(self) -> str:
        return (
            f"Rank {self.rank} on {self.host} is a straggler, because of {self.cause}: "
            f"it was busy for {self.busy:.2f} s, and the others for {self.others_busy:.2f} s."
        )


@dataclass(frozen=True)
class Report:
    """Every rank's time and throughput since the last report."""

    ranks: list[RankReport]
    stragglers: list[Straggler]

    @property
    def tflops(self) -> float:
        """The mean TFLOP/s per device."""
        return statistics.fmean(rank.tflops for rank in self.ranks)


class StragglerDetector:
    """Times every rank, and reports the slow ones.

    Wrap each part of a step in `section`, and call `report` on every rank at intervals. A rank is a straggler once it
    has been `threshold` times as busy as the others' median for `patience` reports in a row. The section called "data"
    counts as loading, and not as computing. Sections in `collective` wait for other ranks, so they are reported but
    don't count as busy. On CUDA the times come from events, which are read only in `report`.
    """

    def __init__(
        self,
        device: torch.device | str = "cpu",
        group: dist.ProcessGroup | None = None,
        threshold: float = 1.3,
        patience: int = 3,
        collective: Collection[str] = (),
    ) -> None:
        self._device, self._group = torch.device(device), group
        self._threshold, self._patience, self._collective = threshold, patience, collective
        self._streaks: Counter[tuple[int, str]] = Counter()
        self._reset()

    @contextmanager
    def section(self, name: str, flops: float = 0.0) -> Iterator[None]:
        """Times the block as part of the section `name`. Sections must not nest."""
        start = self._mark()
        yield
        self._spans.append((name, start, self._mark()))
        self.add_flops(name, flops)

    def add_flops(self, section: str, flops: float) -> None:
        """Adds FLOPs to a section, for work whose size is known only afterwards."""
        self._flops[section] = self._flops.get(section, 0.0) + flops

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block, such as an evaluation or a save, out of the interval."""
        start = self._now()
        yield
        self._started += self._now() - start

    def report(self) -> Report:
        wall = self._now() - self._started
        seconds: dict[str, float] = {}
        for name, start, end in self._spans:
            taken = start.elapsed_time(end) / 1e3 if self._device.type == "cuda" else end - start
            seconds[name] = seconds.get(name, 0.0) + taken
        seconds["waiting"] = seconds.get("waiting", 0.0) + max(wall - sum(seconds.values()), 0.0)
        rank = dist.get_rank() if dist.is_initialized() else 0
        ranks = [RankReport(rank, socket.gethostname(), wall, seconds, self._flops)]
        if dist.is_initialized() and (size := dist.get_world_size(self._group)) > 1:
            ranks *= size
            dist.all_gather_object(ranks, ranks[0], group=self._group)
        lagging = find_laggards(ranks, self._threshold, self._collective)
        self._streaks = Counter({(one.rank, one.cause): self._streaks[one.rank, one.cause] + 1 for one in lagging})
        self._reset()
        return Report(ranks, [one for one in lagging if self._streaks[one.rank, one.cause] >= self._patience])

    def _reset(self) -> None:
        self._spans: list[tuple[str, Any, Any]] = []
        self._flops: dict[str, float] = {}
        self._started = time.perf_counter()

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def find_laggards(ranks: Sequence[RankReport], threshold: float, collective: Collection[str] = ()) -> list[Straggler]:
    """Returns the ranks that held the others up in one interval, each with the cause."""

    def computing(values: dict[str, float]) -> float:
        return sum(value for name, value in values.items() if name not in ("data", "waiting", *collective))

    loads = [(rank.seconds.get("data", 0.0), computing(rank.seconds), computing(rank.flops)) for rank in ranks]
    laggards = []
    for index, (rank, (data, seconds, flops)) in enumerate(zip(ranks, loads, strict=True) if len(ranks) > 1 else []):
        others = zip(*loads[:index], *loads[index + 1 :], strict=True)
        usual_data, usual_seconds, usual_flops = map(statistics.median, others)
        busy, usual = data + seconds, usual_data + usual_seconds
        if busy > threshold * usual and busy - usual > _LEAST_SHARE_LOST * rank.wall:
            slower = seconds * usual_flops >= threshold * usual_seconds * flops
            cause = SLOW_DEVICE if slower or flops <= usual_flops else MORE_WORK
            cause = SLOW_DATA if data - usual_data > seconds - usual_seconds else cause
            laggards.append(Straggler(rank.rank, rank.host, cause, busy, usual))
    return laggards
