"""The gate: compares a candidate draft with the served one, on held-out requests at their own temperatures."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.data.corpus.split import Beginnings, Split, beginnings_of
from megatron_ext.data.reading.calls import Call
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.evaluation import rehearsal
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.evaluation.advice import advice_for_traffic
from megatron_ext.evaluation.answers import Answer
from megatron_ext.evaluation.held_out import replayed_answers
from megatron_ext.evaluation.intervals import FEWEST_PROMPTS, paired_gain
from megatron_ext.evaluation.ngram import lookup_rounds
from megatron_ext.evaluation.prompts import Prompt, images_folder, prompt_of
from megatron_ext.evaluation.unseen import choose_prompts, trained_in_run
from megatron_ext.publishing.advice import Advice
from megatron_ext.refresh.samples import KINDS, Sample, read_calls
from megatron_ext.refresh.sides import Sides, beginnings_in
from megatron_ext.run.corpus import tokenised
from megatron_ext.run.session import Session

_MOST_LOST = 0.02
"""The largest fraction of acceptance length that a candidate may lose, even if the loss is not statistically
significant.
"""
_LARGE_PART = 0.25
"""If this fraction of the new traffic shares an opening, the held-out requests must include some of it."""

type Comparison = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """A held-out call."""

    prompt: Prompt
    temperature: float
    """The temperature, rounded to one decimal so that requests can share batches."""
    chat_id: int
    opening: int | None
    """The hash of the common opening that the request has, if any."""


@dataclass(frozen=True)
class Judgement:
    """The gate's findings."""

    figures: dict[str, Comparison | None]
    """The comparisons on `new` and `old` traffic."""
    chains: list[dict[str, Any]]
    """The candidate's acceptance on new traffic, for each number of draft tokens."""
    advice: Advice | None


class Gate:
    """The held-out requests of new and old traffic, which are read before training to see whether there are enough."""

    def __init__(self, session: Session, text: Path, sides: Path, has_new_target: bool) -> None:
        self._session = session
        new, old, self.shortage = session.world.by_leader(lambda _: self._load(text, sides, has_new_target))
        """`shortage` says why the held-out requests are too few to judge any candidate, or is None."""
        self._held_out = {"new": new, "old": old}

    def _load(self, text: Path, sides: Path, has_new_target: bool) -> tuple[list[Request], list[Request], str | None]:
        """Returns the new and the old requests that leave the target room for an answer, and any shortage of them."""
        chat, config = self._session.chat, self._session.config
        split, images = Sides.read(sides, config.data.held_out), images_folder(config.cache_folder)

        def request_of(call: Call) -> Request:
            prompt = prompt_of(chat, call.conversation, last=True, folder=images)
            beginnings = beginnings_of(call.conversation)
            return Request(
                prompt, round(call.temperature or 0.0, 1), split.key(beginnings), _opening(split, beginnings)
            )

        room = chat.context_length - config.eval.max_new_tokens - config.eval.chain_lengths[-1]
        all_new = list(map(request_of, read_calls(Sample("new", "held_out").path(text))))
        all_old = map(request_of, read_calls(Sample("old", "held_out").path(text)))
        new, old = ([one for one in requests if len(one.prompt.tokens) <= room] for requests in (all_new, all_old))
        too_long = len(all_new) - len(new)
        if has_new_target and _chats(new) < FEWEST_PROMPTS:  # For a new target, the old requests are new too.
            new, old = [*new, *old], []
        traffic = beginnings_in(text, [Sample("new", kind) for kind in KINDS])
        openings = {call[-1]: _opening(split, call) for call in traffic if call}  # A repeated request counts once.
        return new, old, _shortage(new, too_long, Counter(openings.values()))

    def judge(self, resolved: Session) -> "Judge":
        """Samples requests that neither draft was trained on. Their number is one of the resolved settings."""
        trained, chosen = trained_in_run(resolved, tokenised(resolved)), {}
        for age, requests in self._held_out.items():
            selection = choose_prompts(resolved, [request.prompt for request in requests], trained)
            kept = set(map(id, selection.prompts))
            chosen[age] = sorted((one for one in requests if id(one.prompt) in kept), key=lambda one: one.temperature)
        return Judge(resolved, chosen)


class Judge:
    """The target answers each request once. Its answers don't depend on a draft, so each draft is judged by replay."""

    def __init__(self, session: Session, requests: dict[str, list[Request]]) -> None:
        self._session, self._requests = session, requests

    def rehearse(self, drafts: Sequence[Drafter]) -> float:
        """Generates the answers now. Returns the seconds that `compare` will take for these drafts."""
        groups = [group for requests in self._requests.values() for group in _by_temperature(requests)]
        return sum(
            rehearsal.evaluation_s(self._session, draft, prompts, [temperature])
            for draft in drafts
            for temperature, prompts in groups
        )

    def compare(self, candidate: Drafter, served: Drafter | None) -> Judgement:
        """Compares the drafts. If none is served, the acceptance length to beat is 1."""
        answers = {age: self._answers(candidate, requests) for age, requests in self._requests.items()}
        figures = {
            age: self._compare(requests, answers[age], served) if requests else None
            for age, requests in self._requests.items()
        }
        if not (new := answers["new"]):
            return Judgement(figures, [], None)
        chains = [tally_prompts([answer.replayed[count] for answer in new], count) for count in new[0].replayed]
        return Judgement(figures, chains, advice_for_traffic(self._session, candidate, new))

    def _compare(self, requests: list[Request], answers: list[Answer], served: Drafter | None) -> Comparison:
        """Compares the candidate, whose replayed `answers` are given, with the served draft and with n-gram lookup."""
        count = self._session.config.eval.guesses
        plain = [[0] * (len(answer.tokens) - 1) for answer in answers]
        rounds = {
            "candidate": [answer.accepted for answer in answers],
            "served": [answer.accepted for answer in self._answers(served, requests)] if served else plain,
            "ngram": [lookup_rounds(answer.prompt.tokens, answer.tokens, count) for answer in answers],
        }
        by_chat = {name: _joined(requests, its_rounds) for name, its_rounds in rounds.items()}
        tallies = {name: tally_prompts(its_rounds, count) for name, its_rounds in by_chat.items()}
        return {
            "requests": len(requests),
            "conversations": _chats(requests),
            "temperatures": {f"{temperature:g}": len(prompts) for temperature, prompts in _by_temperature(requests)},
            "num_draft_tokens": count,
            **{name: tally["acceptance_length"] or 1.0 for name, tally in tallies.items()},
            **paired_gain(by_chat["candidate"], by_chat["served"]),
        }

    def _answers(self, draft: Drafter, requests: list[Request]) -> list[Answer]:
        groups = _by_temperature(requests)
        return [
            answer
            for temperature, prompts in groups
            for answer in replayed_answers(self._session, draft, prompts, temperature)
        ]


def cause_to_keep(new: Comparison | None, old: Comparison | None) -> str | None:
    """Returns why the served draft is kept, or None if the candidate is better on new traffic and no worse on old."""
    if new is None:
        return "the served draft was trained on all the held-out requests, so they can't judge it"
    if new["verdict"] == "worse" or new["candidate"] < (1 - _MOST_LOST) * new["served"]:
        return "training made the draft worse on new traffic. Lower optimizer.lr, and it is tried again"
    if new["verdict"] != "better":
        return "the candidate is not clearly better on new traffic. More logs or train.minutes may show a gain"
    if old and (old["verdict"] == "worse" or old["candidate"] < (1 - _MOST_LOST) * old["served"]):
        return "the candidate is worse on old traffic. Raise refresh.max_old, or lower optimizer.lr"
    return None


def _opening(split: Split, call: Beginnings) -> int | None:
    depth = split.depth(call)
    return call[depth - 1] if depth else None


def _shortage(requests: Sequence[Request], too_long: int, traffic: Counter[int | None]) -> str | None:
    """Returns why these held-out requests don't represent the `traffic`, or None.

    `traffic` counts the new requests by opening.
    """
    waiting = "They wait for more. For little traffic, raise data.held_out"
    judged = {request.opening for request in requests}
    unjudged = max((count for opening, count in traffic.items() if opening not in judged), default=0)
    if too_long > len(requests):
        return (
            f"{too_long} of the held-out requests, which is most, leave no room for an answer in the target's context. "
            "The new logs wait. Lower eval.max_new_tokens"
        )
    if (chats := _chats(requests)) < FEWEST_PROMPTS:
        return (
            f"the new logs are too few to judge a draft on: {chats} of their conversations are held out, and it takes "
            f"{FEWEST_PROMPTS}. {waiting}"
        )
    if unjudged > _LARGE_PART * traffic.total():
        return (
            f"the new logs are too few to judge a draft on: a part with {unjudged / traffic.total():.0%} of their "
            f"requests has no conversation that is held out. {waiting}"
        )
    return None


def _chats(requests: Sequence[Request]) -> int:
    return len({request.chat_id for request in requests})


def _by_temperature(requests: Sequence[Request]) -> Iterator[tuple[float, list[Prompt]]]:
    for temperature, group in itertools.groupby(requests, lambda request: request.temperature):
        yield temperature, [request.prompt for request in group]


def _joined(requests: Sequence[Request], rounds: Sequence[list[int]]) -> list[list[int]]:
    """Joins the rounds of each conversation's calls.

    They are not independent, so the interval resamples them as a unit.
    """
    chats: dict[int, list[int]] = {}
    for request, its_rounds in zip(requests, rounds, strict=True):
        chats.setdefault(request.chat_id, []).extend(its_rounds)
    return list(chats.values())
