"""Measures a draft's acceptance by real speculative decoding, or by replay where a cache can't be wound back."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.drafting.acceptance import best_chains, by_context, compare, replay, tally_prompts
from megatron_ext.drafting.card import public_name
from megatron_ext.drafting.intervals import CONFIDENCE
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.report import SPEED_UP_ASSUMES, describe, sample_pieces
from megatron_ext.drafting.speculation import speculate
from megatron_ext.errors import require
from megatron_ext.evaluation.measurements import Measurement, Subject, draft_digest, store
from megatron_ext.evaluation.prompts import Prompt, Selection, public_group_names, read_eval_prompts
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.folder import EVALUATION
from megatron_ext.stages.drafts import draft_folder, fill_open_settings, load_draft, published_spec, require_chains_fit
from megatron_ext.stages.seen import choose_prompts, trained_before
from megatron_ext.stages.session import Session
from megatron_ext.stages.teacher import transcriber
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.size import measure

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    prompt: Prompt
    tokens: list[int]
    accepted: list[int]
    replayed: dict[int, list[int]]
    """What `accepted` would be, by the number of draft tokens."""


def evaluate(session: Session) -> dict[str, Any]:
    """Returns what it writes to `eval.json`."""
    session.claim("evaluate", EVALUATION)
    name = session.config.draft.path or str(session.folder.draft)
    return evaluate_draft(session, name, unseen_prompts(session, name))


def eval_prompts(session: Session) -> list[Prompt]:
    """All that `data.eval` has."""
    config, chat = session.config, session.chat
    return session.world.by_leader(lambda _: read_eval_prompts(chat, config.data)) if config.data.eval else []


def unseen_prompts(session: Session, draft: str) -> Selection:
    selection = choose_prompts(session, eval_prompts(session), trained_before(session, draft))
    selection.require_some()
    return selection


def header(session: Session, draft: str, selection: Selection) -> Measurement:
    """What every measurement begins with: its draft, its target and its prompts."""
    folder = draft_folder(session, draft)
    subject = Subject(session.world.by_leader(lambda _: draft_digest(folder)), session.target_fingerprint)
    return subject.header(draft, session.files.name) | selection.facts()


def my_batches(session: Session, prompts: Sequence[Prompt]) -> Iterator[tuple[int, ...]]:
    """Indices of prompts of like length. With a sharded target, every rank must go through them all."""
    world = session.world
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].tokens))
    mine = order if session.shards_target else order[world.rank :: world.size]
    return itertools.batched(mine, session.config.eval.batch_size)


def find_baseline(session: Session, draft: str) -> Path | None:
    """The folder of `eval.baseline`, once its config is known to fit the target. `draft` need not exist yet."""
    name = session.config.eval.baseline
    if name is None:
        return None
    folder = draft_folder(session, name, "eval.baseline")
    require(
        folder.resolve() != Path(draft).expanduser().resolve(),
        f"eval.baseline={name} is the folder of the draft to evaluate. Name another draft, or a copy of the old one.",
    )
    published_spec(session, name, "eval.baseline")
    return folder


def _load(session: Session, name: str) -> Drafter:
    draft = load_draft(session, name)
    require_chains_fit(session, draft.spec)
    return draft.to(session.world.device, session.embedding_and_head.embedding.dtype)


def evaluate_draft(session: Session, name: str, selection: Selection) -> dict[str, Any]:
    session.config = fill_open_settings(session.config, published_spec(session, name))
    config, count = session.config.eval, session.config.eval.guesses
    baseline, about = find_baseline(session, name), header(session, name, selection)
    draft, prompts = _load(session, name), _with_shareable_groups(session, selection.prompts)
    size = measure(session.files)
    cost = draft.weights_read() / (size.active + size.head)
    answers = {t: _answer(session, draft, prompts, t) for t in dict.fromkeys([0.0, *config.temperatures])}
    greedy = answers[0.0]
    chains = [
        _chain(found, temperature, length, draft.passes(length) * cost)
        for temperature, found in answers.items()
        for length in found[0].replayed
    ]
    report = {
        **tally_prompts([answer.accepted for answer in greedy], count),
        **about,
        "confidence": CONFIDENCE,
        "max_new_tokens": config.max_new_tokens,
        "by_group": {group: tally_prompts(rounds, count) for group, rounds in _by_group(greedy).items()},
        "by_context": by_context(((len(answer.prompt.tokens), answer.accepted) for answer in greedy), count),
        "draft_cost": cost,
        "speed_up_assumes": SPEED_UP_ASSUMES,
        "by_chain_length": chains,
        "recommended": best_chains(chains),
        "baseline": _against(session, baseline, greedy) if baseline else None,
        "sample": _sample(session.files.tokenizer, greedy[0]) if config.sample else None,
    }
    session.world.by_leader(lambda _: store(session.folder, EVALUATION, report))
    logger.info("%s", describe(report))
    return report


def _with_shareable_groups(session: Session, prompts: list[Prompt]) -> list[Prompt]:
    if session.config.eval.sample:
        return prompts
    names = public_group_names(sorted({prompt.group for prompt in prompts if prompt.group is not None}))
    for group, name in names.items():
        if name != group:
            logger.info("The source %r is reported as %s, since it is no plain label.", group[:80], name)
    return [Prompt(prompt.tokens, None if prompt.group is None else names[prompt.group]) for prompt in prompts]


def _sample(tokenizer: Any, answer: _Answer) -> dict[str, Any]:
    pieces = sample_pieces(tokenizer, answer.tokens, answer.accepted)
    return {"prompt": tokenizer.decode(answer.prompt.tokens), "pieces": pieces}


def _by_group(answers: Sequence[_Answer]) -> dict[str, list[list[int]]]:
    groups: dict[str, list[list[int]]] = {}
    for answer in answers:
        if answer.prompt.group is not None:
            groups.setdefault(answer.prompt.group, []).append(answer.accepted)
    return dict(sorted(groups.items()))


def _against(session: Session, baseline: Path, ours: Sequence[_Answer]) -> dict[str, Any]:
    """The baseline answers the same prompts itself, since it may read other taps."""
    config, count = session.config.eval, session.config.eval.guesses
    theirs = _answer(session, _load(session, str(baseline)), [answer.prompt for answer in ours], 0.0)
    groups = _by_group(theirs)
    return {
        "draft": public_name(str(config.baseline)),
        **compare([answer.accepted for answer in ours], [answer.accepted for answer in theirs], count),
        "by_group": {group: compare(rounds, groups[group], count) for group, rounds in _by_group(ours).items()},
    }


def _chain(answers: Sequence[_Answer], temperature: float, length: int, cost: float) -> dict[str, Any]:
    counted = tally_prompts([answer.replayed[length] for answer in answers], length)
    speed_up = (counted["acceptance_length"] or 1) / (1 + cost)
    return {"temperature": temperature, **counted, "estimated_speed_up": speed_up}


def _answer(session: Session, draft: Drafter, prompts: Sequence[Prompt], temperature: float) -> list[_Answer]:
    """Every prompt's answer, in order, on every rank."""
    config, world, embedding = session.config.eval, session.world, session.embedding_and_head.embedding
    sampling = Sampling(config.max_new_tokens, session.stop_ids, temperature)
    count, answers = config.guesses, {}
    counts = config.chain_lengths
    transcribe = transcriber(session, draft.spec.taps, temperature)
    target = None if session.config.serves_target else session.target(draft.spec.taps)
    with (
        world.together(in_step=session.shards_target) as poll,
        target.polling(poll) if target else nullcontext(),
        progress(f"evaluating at temperature {temperature:g}, prompt", len(prompts)) as bar,
    ):
        for batch in my_batches(session, prompts):
            poll()
            seeds = [(session.config.train.seed * len(prompts) + index) % 2**63 for index in batch]
            asked = [prompts[index].tokens for index in batch]
            decoder = draft.decoder(embedding, len(batch)) if target and target.can_rewind else None
            with world.watchdog():
                if target and decoder:
                    found = speculate(target, decoder, asked, count, sampling, seeds)
                else:
                    found = transcribe(asked, sampling, seeds, beyond=max(counts))
            for index, transcript in zip(batch, found, strict=True):
                replayed = replay(draft, session.embedding_and_head, transcript, counts)
                accepted = transcript.accepted if decoder else replayed[count]
                answers[index] = _Answer(prompts[index], transcript.answer, accepted, replayed)
            bar.advance(len(batch) * (1 if session.shards_target else world.size))
    everyone = {index: answer for share in world.gather(answers) for index, answer in share.items()}
    return [everyone[index] for index in range(len(prompts))]
