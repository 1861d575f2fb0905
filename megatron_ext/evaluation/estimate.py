"""Estimates the speed-up of a draft, or of n-gram lookup, on the user's hardware and at the user's load."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, Self

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.served_shape import draft_shape
from megatron_ext.evaluation.answers import Answer
from megatron_ext.evaluation.ngram import Lookup
from megatron_ext.hardware.rates import Rates, planned_card, planned_rates
from megatron_ext.hardware.roofline import ModelShape
from megatron_ext.hardware.rounds import DraftShape, Load, Server
from megatron_ext.run.session import Session
from megatron_ext.target.shape import shape_of

LEAST_GAIN = 1.05
"""A smaller speed-up is not worth serving."""
_NEARLY = 0.98
"""Fewer draft tokens are chosen if they reach this share of the best speed-up."""
_LOADS = [2**power for power in range(10)]
_ROOM_FOR_WEIGHTS = 0.85
"""The share of a GPU's memory that weights may take. The KV cache needs the rest."""


class Chain(NamedTuple):
    """What a proposer achieves when it may propose `limit` draft tokens."""

    limit: int
    proposed: float
    """The mean number of draft tokens in a round. N-gram lookup often finds none."""
    accepted: list[list[int]]
    """The accepted draft tokens in each round of each answer."""
    acceptance_length: float

    @classmethod
    def of(cls, limit: int, proposed: float, accepted: list[list[int]]) -> Self:
        return cls(limit, proposed, accepted, 1 + sum(map(sum, accepted)) / max(sum(map(len, accepted)), 1))


class Proposer(NamedTuple):
    """A source of draft tokens, with a `Chain` for each number of them from 1."""

    shape: DraftShape | None
    chains: list[Chain]


def lookup_proposer(answers: Sequence[Answer]) -> Proposer:
    lookups, chains = [Lookup(answer.prompt.tokens, answer.tokens) for answer in answers], []
    for count in answers[0].replayed:
        rounds = [lookup.rounds(count) for lookup in lookups]
        proposed = fmean([one.proposed for answer in rounds for one in answer] or [0])
        chains.append(Chain.of(count, proposed, [[one.accepted for one in answer] for answer in rounds]))
    return Proposer(None, chains)


def fewest_draft_tokens(speed_ups: Sequence[float]) -> int | None:
    """Returns the number of draft tokens to serve, or None. `speed_ups` has a figure for each number from 1."""
    enough = max(_NEARLY * max(speed_ups), LEAST_GAIN)
    return next((count for count, speed_up in enumerate(speed_ups, 1) if speed_up >= enough), None)


@dataclass(frozen=True)
class Estimator:
    """The user's server, as far as it is known: the target, the hardware, the load and the requests' lengths."""

    target: ModelShape
    rates: Rates
    devices: int
    device_type: str
    load: Load

    @classmethod
    def of(cls, session: Session, answers: Sequence[Answer]) -> Self:
        """Assumes requests like those of `answers`, and as many GPUs as the weights need. Every rank calls this."""
        config, device = session.config, session.world.device
        card = session.world.by_leader(lambda _: planned_card(config.plan, device))
        device_type = "cuda" if card else device.type
        target, dtype = shape_of(session.files, device_type), session.files.dtype(device_type)
        devices = config.engine.tensor_parallel if device_type == "cuda" else 1
        while card and target.all_weight_bytes > _ROOM_FOR_WEIGHTS * devices * card.usable_bytes:
            devices *= 2
        rates = session.world.by_leader(lambda _: planned_rates(config.plan, device, dtype))
        prompt, answer = fmean(len(one.prompt.tokens) for one in answers), fmean(len(one.tokens) for one in answers)
        load = Load(config.plan.concurrency, prompt, answer)
        return cls(target, rates.tensor_parallel(devices), devices, device_type, load)

    def proposer(self, draft: Drafter, answers: Sequence[Answer]) -> Proposer:
        chains = [Chain.of(count, count, [one.replayed[count] for one in answers]) for count in answers[0].replayed]
        return Proposer(draft_shape(draft, self.target.head_bytes), chains)

    def pass_cost(self, draft: Drafter) -> float:
        """Returns the weights that a draft's pass reads, as a share of those that the target reads for a token."""
        body = draft_shape(draft, self.target.head_bytes).body
        return (body.active + body.head) / (self.target.active + self.target.head)

    def speed_ups(self, proposer: Proposer, requests: int | None = None) -> list[float]:
        """Returns the speed-up of each chain, by default at the user's load."""
        server = self._server(requests)
        return [server.speed_up(proposer.shape, chain.proposed, chain.acceptance_length) for chain in proposer.chains]

    def best(self, proposer: Proposer, requests: int | None = None) -> dict[str, Any]:
        """Returns the number of draft tokens to serve, and its speed-up. If none gains, that is the least bad one's."""
        speed_ups = self.speed_ups(proposer, requests)
        count = fewest_draft_tokens(speed_ups)
        return {"num_draft_tokens": count, "estimated_speed_up": speed_ups[count - 1] if count else max(speed_ups)}

    def serving(self, draft: Proposer, free: dict[str, Proposer]) -> dict[str, Any]:
        """Returns the `serving` field of `eval.json`. `free` has what the user could serve with no training."""
        loads = sorted({*_LOADS, self.load.requests})
        return {
            "hardware": self.rates.name,
            "device_type": self.device_type,
            "devices": self.devices,
            "concurrency": self.load.requests,
            "prompt_tokens": self.load.prompt,
            "answer_tokens": self.load.answer,
            "by_load": [
                {"concurrency": load, **self.best(draft, load), "plain_tokens_per_s": self._server(load).tokens_per_s()}
                for load in sorted({*loads, *self._where_it_stops_paying(draft, loads)})
            ],
            "free": {name: self.best(proposer) for name, proposer in free.items()},
        }

    def _where_it_stops_paying(self, draft: Proposer, loads: list[int]) -> list[int]:
        """Returns the last load at which the draft gains and the next, if they are within `loads`."""

        def loses(requests: int) -> bool:
            return not self.best(draft, requests)["num_draft_tokens"]

        paying = [load for load in loads if not loses(load)]
        if not paying or paying[-1] == loads[-1]:
            return []
        between = range(paying[-1], loads[loads.index(paying[-1]) + 1] + 1)
        first = between[bisect.bisect_left(between, True, key=loses)]
        return [first - 1, first]

    def _server(self, requests: int | None) -> Server:
        load = Load(requests or self.load.requests, self.load.prompt, self.load.answer)
        return Server(self.target, self.rates, load)
