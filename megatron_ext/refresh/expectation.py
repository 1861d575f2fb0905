"""The acceptance length that a draft's card promises, and the least that a server may show before it has fallen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.errors import UserError
from megatron_ext.files import digest, file_digest, read_json, require_version, write_json
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Ledger
from megatron_ext.run.folder import EVALUATION, RunFolder
from megatron_ext.serving.plugin.megatron_eagle_live.counters import Counts

CHAINS, FORMAT_VERSION = "acceptance.json", 1
"""A version's file with the gate's figures on new traffic, for each number of draft tokens."""
_STANDARD_ERRORS = 3
"""A monitor runs often, so a healthy server should fail only about one check in 700."""
_ERRORS_IN_AN_INTERVAL = 2 * 1.96
_LEAST_FALL = 0.05
"""A replay leaves out `top_p`, penalties and the ends of long answers, so a smaller fall says nothing."""
_ASSUMED_SPREAD = 0.25
"""The standard deviation of one request's acceptance length, as a share of the mean, where none was stored."""


@dataclass(frozen=True)
class Chain:
    """A draft's measured acceptance length with one number of draft tokens."""

    draft_tokens: int
    length: float
    requests: int
    interval: list[float] | None = None

    @classmethod
    def of_row(cls, row: dict[str, Any]) -> "Chain":
        return cls(row["num_draft_tokens"], row["acceptance_length"], row["prompts"], row["interval"])

    @property
    def spread(self) -> float:
        """The standard deviation of one request's acceptance length. A request's rounds are not independent."""
        if self.interval is None:
            return _ASSUMED_SPREAD * self.length
        return (self.interval[1] - self.interval[0]) / _ERRORS_IN_AN_INTERVAL * math.sqrt(self.requests)


@dataclass(frozen=True)
class Expectation:
    """A draft's chains, from the shortest."""

    chains: Sequence[Chain]

    def length(self, mean_draft_tokens: float, most_draft_tokens: int) -> float:
        """Returns the acceptance length to expect from rounds with that mean number of draft tokens.

        Each further draft token adds less than the one before. So of all mixtures with that mean, the one of only the
        shortest and the longest chains accepts least, and it is assumed.
        """
        ends = [1, most_draft_tokens]
        return float(np.interp(mean_draft_tokens, ends, np.interp(ends, *self._curve())))

    def least(self, counts: Counts, most_draft_tokens: int) -> float:
        """Returns the lowest acceptance length that the noise of the card's sample and of this traffic explains."""
        expected = self.length(counts.draft_tokens, most_draft_tokens)
        nearest = min(self.chains, key=lambda chain: abs(chain.draft_tokens - counts.draft_tokens))
        error = nearest.spread * math.sqrt(1 / nearest.requests + 1 / counts.requests)
        return expected - max(_STANDARD_ERRORS * error, _LEAST_FALL * expected)

    def _curve(self) -> tuple[list[int], list[float]]:
        """Returns the points between which a straight line is a lower bound. With no draft token, the length is 1."""
        return [0, *(chain.draft_tokens for chain in self.chains)], [1.0, *(chain.length for chain in self.chains)]


def write_chains(version: RunFolder, rows: Sequence[dict[str, Any]]) -> None:
    write_json(version / CHAINS, {"version": FORMAT_VERSION, "by_chain_length": list(rows)})


def expectation_of(home: Home) -> Expectation:
    """Returns what the gate measured for `current`, or else what `evaluate` did. A run's `draft` has the latter."""
    folder = RunFolder(home.path)
    draft = folder.own_draft
    if not (draft / "model.safetensors").exists():
        state = "Its draft was withdrawn" if home.withdrawn.is_symlink() else "It has no draft"
        raise UserError(f"output_dir={home.path} has no card to hold a server against. {state}.")
    chains = (_of_the_gate(home) if home.current.is_symlink() else []) or _of_evaluate(folder / EVALUATION, draft)
    if not chains:
        raise UserError(
            f"The acceptance of {draft} was never measured. Run `megatron-eagle evaluate` with this output_dir, and "
            "with requests like the server's as data.eval."
        )
    return Expectation(chains)


def _of_the_gate(home: Home) -> list[Chain]:
    number = home.served
    assert number
    if (path := home.version(number) / CHAINS).exists():
        stored = read_json(path)
        require_version(stored["version"], FORMAT_VERSION, path)
        return _chains(stored["by_chain_length"])
    # An earlier release's version has one figure in the history. So has an adopted one, once a refresh has kept it.
    for outcome in Ledger.read(home.ledger).history:
        if (new := outcome["new"]) and outcome["served"] == number:
            length = new["candidate" if outcome["outcome"] == "promoted" else "served"]
            return [Chain(new["num_draft_tokens"], length, new["conversations"])]
    return []


def _of_evaluate(path: Path, draft: Path) -> list[Chain]:
    evaluation = read_json(path) if path.exists() else {}
    if evaluation.get("draft_digest") != digest([file_digest(draft / "model.safetensors")]):
        return []
    rows = evaluation.get("by_chain_length", [])
    # The counters don't tell the requests' temperatures, so the highest that was measured counts.
    hottest = max((row["temperature"] for row in rows), default=None)
    return _chains([row for row in rows if row["temperature"] == hottest])


def _chains(rows: Sequence[dict[str, Any]]) -> list[Chain]:
    return [Chain.of_row(row) for row in rows if row["rounds"]]
