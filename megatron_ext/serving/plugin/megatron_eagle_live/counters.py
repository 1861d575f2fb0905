"""Reads the counters of speculative decoding from vLLM's or SGLang's Prometheus metrics."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from typing import Any

VERSION, IS_CURRENT = "megatron_eagle:draft_version", "megatron_eagle:draft_is_current"
AT_SWAP = "megatron_eagle:count_at_swap"
"""The plugin's gauge that has each of the `Counts` as it was when the served draft was swapped in."""


@dataclass(frozen=True)
class Counts:
    """Some traffic's totals."""

    requests: int = 0
    rounds: int = 0
    """The number of times that the target verified a request's draft tokens."""
    drafted: int = 0
    accepted: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(ours - theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def includes(self, earlier: "Counts") -> bool:
        """Returns False if a counter has gone down since then, as after a restart."""
        return min(astuple(self - earlier)) >= 0

    @property
    def acceptance_length(self) -> float:
        return 1 + self.accepted / self.rounds

    @property
    def draft_tokens(self) -> float:
        """The mean number of draft tokens in a round."""
        return self.drafted / self.rounds


class Metrics:
    """A server's metrics, from prometheus_client's parser or from a registry's `collect`."""

    def __init__(self, families: Iterable[Any]) -> None:
        self._samples = [sample for family in families for sample in family.samples]

    def values(self, name: str, **labels: str) -> list[float]:
        """Returns the value of each series with these labels. Data-parallel engines have one each."""
        return [one.value for one in self._samples if one.name == name and labels.items() <= one.labels.items()]

    def total(self, name: str, **labels: str) -> int:
        return int(sum(self.values(name, **labels)))

    def of_vllm(self) -> Counts | None:
        """Returns the totals since vLLM started, or None if these are not the metrics of a vLLM with a draft."""
        if not self.values("vllm:spec_decode_num_drafts_total"):
            return None
        # vLLM 0.36 may verify fewer than it drafts.
        verified = self.total("vllm:spec_decode_num_verified_tokens_total")
        return Counts(
            requests=self.total("vllm:request_success_total"),
            rounds=self.total("vllm:spec_decode_num_drafts_total"),
            drafted=verified or self.total("vllm:spec_decode_num_draft_tokens_total"),
            accepted=self.total("vllm:spec_decode_num_accepted_tokens_total"),
        )

    def at_swap(self) -> Counts:
        return Counts(*(self.total(AT_SWAP, count=field.name) for field in fields(Counts)))
