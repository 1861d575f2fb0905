"""Reads a server's counters, and finds their recent part. They count from the server's start, across its drafts."""

from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from megatron_ext.errors import UserError, one_line
from megatron_ext.monitoring.config import MonitorConfig
from megatron_ext.refresh.served import read_record
from megatron_ext.serving.http import RequestFailed, Server
from megatron_ext.serving.plugin.megatron_eagle_live.acceptance import Days
from megatron_ext.serving.plugin.megatron_eagle_live.counters import VERSION, Counts, Metrics

RECENT_REQUESTS = 200
"""A check looks back to the latest earlier one that has this many requests after it."""
_TIMEOUT_S = 30


@dataclass(frozen=True)
class Reading:
    """A server's counters at one time."""

    counts: Counts
    most_draft_tokens: int | None
    """This is None until SGLang first reports it."""
    started: float | None = None
    """The time at which the server started. With several API servers, its metrics don't have it."""
    has_plugin: bool = False
    version: int | None = None
    """The draft that the plugin serves."""
    at_swap: Counts = field(default_factory=Counts)


def read_server(config: MonitorConfig) -> Reading:
    with closing(Server(config.url, _TIMEOUT_S, config.api_key_env, "monitor", proxied=True)) as server:
        try:
            metrics = Metrics(text_string_to_metric_families(server.get("/metrics").text))
        except (RequestFailed, ValueError) as error:
            raise UserError(
                f"monitor.server gives no Prometheus metrics ({server.without_key(one_line(error))[:400]}). Check its "
                "address. SGLang needs --enable-metrics."
            ) from None
    if reading := _of_vllm(metrics) or _of_sglang(metrics):
        return reading
    raise UserError(
        "monitor.server counts no speculative decoding. It must be a vLLM or SGLang that serves a draft, and vLLM must "
        "not have --disable-log-stats."
    )


def _of_vllm(metrics: Metrics) -> Reading | None:
    if (counts := metrics.of_vllm()) is None:
        return None
    positions = len(metrics.values("vllm:spec_decode_num_accepted_tokens_per_pos_total"))
    engines = len(metrics.values("vllm:spec_decode_num_drafts_total"))
    plugin = bool(metrics.values(VERSION)), metrics.total(VERSION) or None, metrics.at_swap()
    return Reading(counts, positions // engines, _started(metrics), *plugin)


def _of_sglang(metrics: Metrics) -> Reading | None:
    if not metrics.values("sglang:max_total_num_tokens"):
        return None
    rounds = metrics.total("sglang:realtime_spec_verify_calls_total")
    tokens = metrics.total("sglang:realtime_tokens_total", mode="decode")
    if tokens and not rounds:
        return None
    # SGLang counts the target's own token too. It gives only the present number, which may follow the load.
    slots = int(min(metrics.values("sglang:spec_num_draft_tokens"), default=0))
    counts = Counts(metrics.total("sglang:num_requests_total"), rounds, 0, tokens - rounds)
    return Reading(counts, slots - 1 if slots > 1 else None, _started(metrics))


def _started(metrics: Metrics) -> float | None:
    return next(iter(metrics.values("process_start_time_seconds")), None)


@dataclass
class Watch:
    """What earlier checks of one server saw."""

    days: Days = field(default_factory=Days)
    """The totals of a server that has no plugin to keep them."""
    earlier: list[Counts] = field(default_factory=list)
    started: float | None = None
    version: int | None = None
    """The served draft. Without the plugin, it is taken to be what was current at the first check after a start."""

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        days, stored = read_record(path)
        return cls(days, [Counts(**one) for one in stored["readings"]], stored["started"], stored["draft"])

    def write(self, path: Path) -> None:
        self.days.write(path, readings=list(map(asdict, self.earlier)), started=self.started, draft=self.version)

    def add(self, reading: Reading, current: int | None) -> Counts:
        """Notes the reading, and returns the recent traffic: that of the served draft, or its latest part."""
        now = reading.counts
        if not self.earlier or reading.started != self.started or not now.includes(self.earlier[-1]):
            self.earlier, self.started, self.version = [Counts()], reading.started, current
        if reading.has_plugin:
            self.version = reading.version
        elif (new := now - self.earlier[-1]).rounds:
            self.days.add(new, self.version)
        starts = [reading.at_swap, *(one for one in self.earlier if one.rounds > reading.at_swap.rounds)]
        first = max((n for n, one in enumerate(starts) if (now - one).requests >= RECENT_REQUESTS), default=0)
        # Of two readings with no request between them, the earlier is not needed. So few are ever kept.
        self.earlier = [*(one for one in starts[first:] if one.requests < now.requests), now]
        return now - starts[first]
