"""Measures a draft's acceptance, by replaying speculative decoding on the target's answers."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.data.corpus.summary import spelt_out
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.errors import require
from megatron_ext.evaluation.acceptance import by_context, compare, tally_prompts
from megatron_ext.evaluation.answers import Answer, Answering, answer_prompts, by_group, by_images
from megatron_ext.evaluation.estimate import Estimator, Proposer, lookup_proposer
from megatron_ext.evaluation.intervals import CONFIDENCE
from megatron_ext.evaluation.measurements import store
from megatron_ext.evaluation.prompts import Prompt, Selection, public_group_names
from megatron_ext.evaluation.subjects import own_head
from megatron_ext.evaluation.unseen import header
from megatron_ext.evaluation.wording import describe, describe_assumptions, sample_pieces
from megatron_ext.names import public_name
from megatron_ext.run.drafts import draft_folder, load_draft, published_spec, require_chains_fit
from megatron_ext.run.folder import EVALUATION
from megatron_ext.run.session import Session
from megatron_ext.settings.draft import with_chain_lengths

logger = logging.getLogger(__name__)


def find_baseline(session: Session, draft: str) -> Path | None:
    """Returns the folder of `eval.baseline`, after checking that it fits the target. `draft` need not exist yet."""
    name = session.config.eval.baseline
    if not name:
        return None
    folder = draft_folder(session, name)
    require(
        folder.resolve() != Path(draft).expanduser().resolve(),
        f"eval.baseline={name} is the folder of the draft to evaluate. Name another draft, or a copy of the old one.",
    )
    published_spec(session, name)
    return folder


def load_to_evaluate(session: Session, name: str) -> Drafter:
    draft = load_draft(session, name)
    require_chains_fit(session, draft.spec)
    return draft.to(session.world.device, session.embedding_and_head.embedding.dtype)


def evaluate_draft(
    session: Session, name: str, selection: Selection, answer: Answering = answer_prompts
) -> dict[str, Any]:
    session = session.with_config(with_chain_lengths(session.config, published_spec(session, name)))
    config, count = session.config.eval, session.config.eval.guesses
    baseline, about = find_baseline(session, name), header(session, name, selection)
    draft, prompts = load_to_evaluate(session, name), _with_shareable_groups(session, selection.prompts)
    answers = {t: answer(session, draft, prompts, t) for t in config.all_temperatures}
    greedy, estimator = answers[0.0], Estimator.of(session, answers[0.0])
    proposers = {temperature: estimator.proposer(draft, found) for temperature, found in answers.items()}

    @functools.cache
    def rival(its_name: str) -> tuple[list[Answer], Proposer]:
        other = load_to_evaluate(session, its_name)
        found = answer(session, other, prompts, 0.0)
        return found, estimator.proposer(other, found)

    free = {"ngram": lookup_proposer(greedy)}
    if head := own_head(session, name):
        _, free["mtp"] = rival(head)
    serving = estimator.serving(proposers[0.0], free)
    by_temperature = [{"temperature": t, **_with_groups(found, count)} for t, found in answers.items()]
    evaluation = {
        **tally_prompts([one.accepted for one in greedy], count),
        **about,
        "confidence": CONFIDENCE,
        "max_new_tokens": config.max_new_tokens,
        "by_group": by_temperature[0]["by_group"],
        "by_temperature": by_temperature,
        "by_images": {name: tally_prompts(rounds, count) for name, rounds in by_images(greedy).items()},
        "by_context": by_context(((len(one.prompt.tokens), one.accepted) for one in greedy), count),
        "draft_cost": estimator.pass_cost(draft),
        "speed_up_assumes": describe_assumptions(serving),
        **_by_chain_length(estimator, proposers),
        "serving": serving,
        "free": {key: tally_prompts(proposer.chains[count - 1].accepted, count) for key, proposer in free.items()},
        "baseline": _against(session, greedy, rival(str(config.baseline))[0]) if baseline else None,
        "sample": _sample(session.files.tokenizer, greedy[0]) if config.sample else None,
    }
    session.world.by_leader(lambda _: store(session.folder, EVALUATION, evaluation))
    logger.info("%s", describe(evaluation))
    return evaluation


def greedy_acceptance(session: Session, name: str, prompts: Sequence[Prompt], answer: Answering) -> float:
    answers = answer(session, load_to_evaluate(session, name), prompts, 0.0)
    return tally_prompts([one.accepted for one in answers], session.config.eval.guesses)["acceptance_length"] or 1.0


def _by_chain_length(estimator: Estimator, proposers: dict[float, Proposer]) -> dict[str, Any]:
    """Returns each temperature's figures for every number of draft tokens, and the number to serve."""
    rows, recommended = [], []
    for temperature, proposer in proposers.items():
        for chain, speed_up in zip(proposer.chains, estimator.speed_ups(proposer), strict=True):
            counted = tally_prompts(chain.accepted, chain.limit)
            rows.append({"temperature": temperature, **counted, "estimated_speed_up": speed_up})
        count = estimator.best(proposer)["num_draft_tokens"]
        recommended.append({"temperature": temperature, "num_draft_tokens": count})
    return {"by_chain_length": rows, "recommended": recommended}


def _with_groups(answers: Sequence[Answer], count: int) -> dict[str, Any]:
    groups = {group: tally_prompts(rounds, count) for group, rounds in by_group(answers).items()}
    return tally_prompts([one.accepted for one in answers], count) | {"by_group": groups}


def _with_shareable_groups(session: Session, prompts: list[Prompt]) -> list[Prompt]:
    if session.config.eval.sample:
        return prompts
    names = public_group_names(sorted({prompt.group for prompt in prompts if prompt.group is not None}))
    for group, name in names.items():
        if name != group:
            logger.info("The source %r is reported as %s, since its name might be private.", group[:80], name)
    return [replace(prompt, group=None if prompt.group is None else names[prompt.group]) for prompt in prompts]


def _sample(tokenizer: Any, answer: Answer) -> dict[str, Any]:
    pieces = sample_pieces(tokenizer, answer.tokens, answer.accepted)
    return {"prompt": spelt_out(answer.prompt.key, tokenizer), "pieces": pieces}


def _against(session: Session, ours: Sequence[Answer], theirs: Sequence[Answer]) -> dict[str, Any]:
    """Compares the draft with the baseline. The target answers for each, since they may read different layers."""
    config, count = session.config.eval, session.config.eval.guesses
    groups, kinds = by_group(theirs), by_images(theirs)
    return {
        "draft": public_name(str(config.baseline)),
        **compare([one.accepted for one in ours], [one.accepted for one in theirs], count),
        "by_group": {group: compare(rounds, groups[group], count) for group, rounds in by_group(ours).items()},
        "by_images": {name: compare(rounds, kinds[name], count) for name, rounds in by_images(ours).items()},
    }
