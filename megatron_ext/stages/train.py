"""From a model name and a data file to an exported, evaluated draft."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from megatron_ext.config import Config
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.evaluation import rehearsal
from megatron_ext.evaluation.answers import Answering, answer_prompts
from megatron_ext.evaluation.held_out import evaluation_in_training, replayed_answers
from megatron_ext.evaluation.measurements import Subject, write_report
from megatron_ext.evaluation.prompts import Selection
from megatron_ext.evaluation.subjects import comparable_start, resolve_baseline
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.evaluation.unseen import choose_prompts, eval_prompts, held_out_prompts, trained_in_run
from megatron_ext.evaluation.wording import describe_prompts
from megatron_ext.files import scratch_beside
from megatron_ext.monitoring.trackers import Trackers
from megatron_ext.publishing.card import ModelCard
from megatron_ext.publishing.copies import copy_draft
from megatron_ext.publishing.families import SGLANG, VLLM
from megatron_ext.run import budget
from megatron_ext.run.assembly import build_trainer
from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.drafts import draft_folder, published_spec, warn_of_missing_lines
from megatron_ext.run.dry_run import dry_run
from megatron_ext.run.features import reason_not_to_cache
from megatron_ext.run.folder import CONFIG, METRICS, VERSIONS
from megatron_ext.run.plan import Plan, begin, plan_training
from megatron_ext.run.record import RunRecord
from megatron_ext.run.resolve import provisional_spec, select_kernels
from megatron_ext.run.session import Session
from megatron_ext.run.settings import checked_origin, tracked_settings
from megatron_ext.stages import Result
from megatron_ext.stages.evaluate import evaluate_draft, find_baseline, greedy_acceptance, load_to_evaluate
from megatron_ext.stages.export import export_checkpoint, place_draft, write_card_and_report
from megatron_ext.stages.generate import generate
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from megatron_ext.training.loop import Loop, Saving

logger = logging.getLogger(__name__)


type Rehearsal = Callable[[Drafter], float]
"""Gives the seconds that a caller will need after training, for a draft like this one."""


@dataclass(frozen=True)
class Exported:
    """A finished run's draft, which has no card yet."""

    checkpoint: Checkpoint
    record: RunRecord
    subject: Subject
    selection: Selection
    evaluation: dict[str, Any] | None
    start: Spec | None = None
    """If the draft is the one that the run began with."""


def train(session: Session) -> Result:
    if session.config.dry_run:
        dry_run(session)
        return Result(None, None)
    exported = train_and_export(session)
    if exported is None:
        return Result(None, None)
    exported = _or_the_start(session, exported)
    session.world.by_leader(lambda _: card_of(session, exported).log_command(session.folder.draft))
    return Result(session.folder.draft, exported.evaluation)


def train_and_export(session: Session, rehearse: Rehearsal = lambda _: 0.0) -> Exported | None:
    """None after `train.exit_after_steps`."""
    world, folder = session.world, session.folder
    session.lock(folder.lock)
    world.by_leader(lambda _: folder.claim_export([CONFIG, VERSIONS, METRICS], session.config.inputs("train")))
    session.backend.reader.check()
    checkpoints = Checkpoints(folder.checkpoints, session.config.checkpoint.keep)

    is_over, selection = _train(session, checkpoints, rehearse)
    if not is_over:
        logger.info("Stopped at train.exit_after_steps. The same command goes on.")
        world.by_leader(lambda _: write_report(folder, {}))
        return None
    gc.collect()  # The wrappers' hooks hold the optimizer's memory in a cycle.

    newest = checkpoints.newest(world)
    assert newest is not None
    last = world.by_leader(lambda _: checkpoints.to_export(newest))
    record = RunRecord.of(last)
    subject = world.by_leader(lambda _: export_checkpoint(last, record, folder))
    return Exported(last, record, subject, selection, _evaluate(session, selection))


def card_of(session: Session, exported: Exported) -> ModelCard:
    """Writes it, and the report. For one rank."""
    return write_card_and_report(session.config, exported.checkpoint, exported.record, exported.subject, exported.start)


def _answering(session: Session) -> Answering:
    return replayed_answers if session.config.train.minutes else answer_prompts


def _evaluate(session: Session, selection: Selection) -> dict[str, Any] | None:
    if not selection.prompts:
        return None
    return evaluate_draft(session, str(session.folder.draft), selection, _answering(session))


def _or_the_start(session: Session, exported: Exported) -> Exported:
    """The starting draft is a candidate too. It takes the trained one's place if it accepts more."""
    start, folder, evaluation = comparable_start(session), session.folder, exported.evaluation
    if not (start and evaluation and evaluation["rounds"]):
        return exported
    if session.config.eval.baseline == start:
        before = evaluation["baseline"]["acceptance_length"]
    else:
        before = greedy_acceptance(session, start, exported.selection.prompts, _answering(session))
    if before <= evaluation["acceptance_length"]:
        return exported
    logger.warning(
        "Training made the draft worse: it accepts %.3f, and the starting draft %.3f. So %s is the starting draft. "
        "Lower optimizer.lr, or give more data. `export` writes the trained one all the same.",
        *(evaluation["acceptance_length"], before, folder.draft),
    )
    source = draft_folder(session, start)

    def place(_: object) -> Subject:
        with scratch_beside(folder.draft) as copy:
            copy_draft(source, copy)
            return place_draft(copy, exported.checkpoint, exported.record, folder)

    subject = session.world.by_leader(place)
    if session.config.eval.baseline == start:
        session.config = session.config.fill({"eval.baseline": None}, "the starting draft's win", overrule=True)
    evaluation = _evaluate(session, exported.selection)
    return replace(exported, subject=subject, evaluation=evaluation, start=published_spec(session, start))


def _train(session: Session, checkpoints: Checkpoints, rehearse: Rehearsal) -> tuple[bool, Selection]:
    """Returns whether training is over, and the prompts to evaluate on. What is quick to refuse comes first."""
    spec = provisional_spec(session)
    warn_of_missing_lines(session, spec, VLLM)
    origin = checked_origin(session)
    prompts = eval_prompts(session)
    resolve_baseline(session, str(session.folder.draft))
    find_baseline(session, str(session.folder.draft))
    if session.config.trains_on_generated:
        select_kernels(session, spec)

    cached_next = not reason_not_to_cache(session, reused=_may_repeat(session.config))
    corpus = training_corpus(
        session, partial(generate, session, cached_next, budget.time_at(session, budget.GENERATING))
    )
    plan = plan_training(session, origin, corpus, checkpoints)
    warn_of_missing_lines(session, plan.draft.spec, SGLANG)  # Its line depends on the head, which the rules settle.
    trained = (plan.resumed and TrainedPrompts.in_checkpoint(plan.resumed)) or trained_in_run(session, corpus)
    selection = choose_prompts(session, prompts or held_out_prompts(session, corpus.folder), trained)
    if selection.prompts or selection.seen_left_out:
        logger.info("Evaluation: %d prompts. %s", len(selection.prompts), describe_prompts(selection.facts()))
    if prompts and not plan.resumed:
        selection.require_some()
    if plan.is_over:
        logger.info("All %d steps are already done.", plan.done)
        return True, selection
    return _take_steps(session, plan, checkpoints, selection, trained, rehearse), selection


def _may_repeat(config: Config) -> bool:
    """Whether there may be a second epoch, as far as that is known before there is a corpus."""
    if "train.epochs" in config.pending():
        return not config.train.max_steps
    return (config.train.epochs or 1) > 1


def _take_steps(
    session: Session,
    plan: Plan,
    checkpoints: Checkpoints,
    selection: Selection,
    trained: TrainedPrompts,
    rehearse: Rehearsal,
) -> bool:
    config, world, folder = session.config, session.world, session.folder
    world.by_leader(lambda _: begin(session, plan, checkpoints))
    logger.info("%s", plan.summary)
    evaluation = evaluation_in_training(session, selection, plan.draft, plan.steps)
    ending_s = _rehearse_ending(session, plan, selection, rehearse) if config.train.minutes else None
    trainer = build_trainer(session, plan.corpus, plan.draft, plan.steps, plan.reuses_features, plan.resumed)
    pace = None if ending_s is None else budget.pace(session, plan.resumed, plan.order.steps_per_epoch, ending_s)
    steps = f"as many steps as fit in {config.train.minutes:g} minutes" if pace else f"{trainer.last_step} steps"
    logger.info("Training for %s, %d an epoch, on %s.", steps, plan.order.steps_per_epoch, trainer.updater)
    tensors = {"vocabulary": plan.draft.vocabulary, **trained.for_checkpoint()}
    with ExitStack() as stack:
        trackers = None
        if world.leads:
            trackers = Trackers(config.log, folder / METRICS, plan.done, tracked_settings(config))
            stack.enter_context(closing(trackers))
        return Loop(
            trainer,
            plan.order,
            config.train,
            config.log,
            write=trackers.write if trackers else lambda _: None,
            saving=Saving(checkpoints, config.checkpoint.every, asdict(plan.record), tensors),
            traces=folder.traces,
            evaluation=evaluation,
            pace=pace,
        ).run()


def _rehearse_ending(session: Session, plan: Plan, selection: Selection, rehearse: Rehearsal) -> float:
    """The seconds that the last save, the export and the evaluation will take."""
    config, seconds = session.config, rehearsal.export_s(session, plan.draft)
    draft = deepcopy(plan.draft).to(session.world.device, session.embedding_and_head.embedding.dtype)
    if selection.prompts:
        evaluations = 2 if config.draft.path else 1  # The starting draft may take the trained one's place.
        seconds += evaluations * rehearsal.evaluation_s(session, draft, selection.prompts, config.eval.all_temperatures)
        for rival in filter(None, dict.fromkeys([config.eval.baseline, comparable_start(session)])):
            seconds += rehearsal.evaluation_s(session, load_to_evaluate(session, rival), selection.prompts, [0])
    return seconds + rehearse(draft)
