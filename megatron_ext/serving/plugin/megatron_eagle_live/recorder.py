"""Says in vLLM's metrics which draft is served, and records that draft's acceptance for the refresh page."""

import asyncio
import logging
import uuid
from dataclasses import asdict
from pathlib import Path

from prometheus_client import Gauge
from vllm.v1.metrics.prometheus import get_prometheus_registry

from .acceptance import FOLDER, Days
from .counters import AT_SWAP, IS_CURRENT, VERSION, Counts, Metrics

logger = logging.getLogger("vllm.megatron_eagle")


class Recorder:
    """The record of one server's life."""

    def __init__(self, home: Path) -> None:
        self._path = home / FOLDER / f"serve-{uuid.uuid4().hex[:12]}.json"
        self._days, self._recorded = Days(), Counts()
        self._version: int | None = None
        self._has_warned = False
        self._version_gauge = _gauge(VERSION, "The served draft's version in its home, or 0 if that is unknown.")
        self._at_swap = _gauge(AT_SWAP, "vLLM's counters when the served draft was swapped in.", "count")
        self.is_current = _gauge(IS_CURRENT, "1 if the served draft is the home's current, and otherwise 0.")

    def begin(self, version: int | None) -> None:
        """Credits the traffic that is not yet recorded, and all that follows, to this version."""
        self._version = version
        self._version_gauge.set(version or 0)
        for name, count in asdict(self._recorded).items():
            self._at_swap.labels(name).set(count)

    async def record(self) -> None:
        await asyncio.to_thread(self._record)

    def _record(self) -> None:
        counts = Metrics(get_prometheus_registry().collect()).of_vllm()
        if counts is None or counts == self._recorded:  # There are none with --disable-log-stats.
            return
        self._days.add(counts - self._recorded, self._version)
        self._recorded = counts
        try:
            self._days.write(self._path)
        except OSError as error:
            if not self._has_warned:
                logger.warning("The refresh page lacks this server's acceptance until it can be written: %s", error)
            self._has_warned = True


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(name, meaning, labels, multiprocess_mode="mostrecent")
