"""Resolves a run's settings, trains by the plan, then exports and evaluates. `train` and `refresh` both do this."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

from megatron_ext.config import Config
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.evaluation import rehearsal
from megatron_ext.evaluation.answers import Answering, answer_prompts
from megatron_ext.evaluation.held_out import evaluation_in_training, replayed_answers
from megatron_ext.evaluation.measure import evaluate_draft, find_baseline, load_to_evaluate
from megatron_ext.evaluation.measurements import Subject, write_report
from megatron_ext.evaluation.prompts import Selection
from megatron_ext.evaluation.subjects import comparable_start, own_head, resolve_baseline
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.evaluation.unseen import choose_prompts, eval_prompts, held_out_prompts, trained_in_run
from megatron_ext.evaluation.wording import describe_prompts
from megatron_ext.monitoring.spending import Spending
from megatron_ext.monitoring.trackers import Trackers
from megatron_ext.pipeline.exporting import export_checkpoint, write_card_and_report
from megatron_ext.publishing.card import ModelCard
from megatron_ext.publishing.families import SGLANG, VLLM
from megatron_ext.run import budget
from megatron_ext.run.assembly import build_trainer
from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.drafts import warn_of_missing_lines
from megatron_ext.run.features import reason_not_to_cache
from megatron_ext.run.folder import CONFIG, METRICS, VERSIONS
from megatron_ext.run.plan import Plan, begin, note_little_data, plan_training
from megatron_ext.run.record import RunRecord
from megatron_ext.run.recording import checked_origin, tracked_settings
from megatron_ext.run.resolve import provisional_spec, resolve_inputs, resolve_kernels
from megatron_ext.run.session import Session
from megatron_ext.run.verdict import require_room, require_room_for_target
from megatron_ext.settings.budget import GENERATING
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from megatron_ext.training.loop import Loop, Saving

logger = logging.getLogger(__name__)


type Rehearsal = Callable[[Session, Drafter], float]
"""A function that returns the seconds that the caller will need after training, for a draft like this one."""


@dataclass(frozen=True)
class Exported:
    """A finished run's draft, which has no card yet."""

    session: Session
    """The session that trained it, in which every setting is resolved."""
    checkpoint: Checkpoint
    record: RunRecord
    subject: Subject
    selection: Selection
    evaluation: dict[str, Any] | None
    start: Spec | None = None
    """The starting draft's spec, if that draft was exported in place of the trained one."""


def train_and_export(session: Session, rehearse: Rehearsal = lambda *_: 0.0) -> Exported | None:
    """Trains, exports and evaluates. Returns None if the run stopped at `train.exit_after_steps`."""
    world, folder = session.world, session.folder
    session.lock(folder.lock)
    session.count_spending("train")
    world.by_leader(lambda _: folder.claim_export([CONFIG, VERSIONS, METRICS], session.config.inputs("train")))
    session.backend.reader.check()
    checkpoints = Checkpoints(folder.checkpoints, session.config.checkpoint.keep)

    plan, selection, trained = _prepare(resolve_inputs(session), checkpoints)
    session = session.with_config(plan.config)
    if plan.is_over:
        logger.info("All %d steps are already done.", plan.done)
    elif not _take_steps(session, plan, checkpoints, selection, trained, rehearse):
        logger.info("Stopped at train.exit_after_steps. The same command resumes the run.")
        session.shared(Spending).note()
        world.by_leader(lambda _: write_report(folder, {}))
        return None
    steps_per_epoch = plan.order.steps_per_epoch
    del plan  # Its draft takes memory that the evaluation needs.
    gc.collect()  # The wrappers' hooks hold the optimizer's memory in a cycle.

    newest = checkpoints.newest(world)
    assert newest is not None
    last = world.by_leader(lambda _: checkpoints.to_export(newest))
    note_little_data(newest.step, steps_per_epoch, "saw")
    record = RunRecord.of(last)
    subject = world.by_leader(lambda _: export_checkpoint(last, record, folder))
    return Exported(session, last, record, subject, selection, evaluate_export(session, selection))


def card_of(exported: Exported) -> ModelCard:
    """Writes the model card and the report, and returns the card. Only one rank calls this."""
    config = exported.session.config
    exported.session.shared(Spending).note()
    return write_card_and_report(config, exported.checkpoint, exported.record, exported.subject, exported.start)


def answering(session: Session) -> Answering:
    return replayed_answers if session.config.train.minutes else answer_prompts


def evaluate_export(session: Session, selection: Selection) -> dict[str, Any] | None:
    if not selection.prompts:
        return None
    return evaluate_draft(session, str(session.folder.draft), selection, answering(session))


def _prepare(session: Session, checkpoints: Checkpoints) -> tuple[Plan, Selection, TrainedPrompts]:
    """Returns the plan, the prompts to evaluate on, and the prompts trained on. The quickest checks come first."""
    spec = provisional_spec(session)
    warn_of_missing_lines(session, spec, VLLM)
    origin = checked_origin(session)
    prompts = eval_prompts(session)
    session = resolve_baseline(session, str(session.folder.draft))
    find_baseline(session, str(session.folder.draft))
    if session.config.trains_on_generated:
        require_room_for_target(session)
        session = resolve_kernels(session, spec)

    cached_next = not reason_not_to_cache(session, reused=_may_repeat(session.config))
    corpus = training_corpus(session, cached_next, budget.time_at(session, GENERATING))
    require_room(session, corpus)
    plan = plan_training(session, origin, corpus, checkpoints)
    session = session.with_config(plan.config)
    warn_of_missing_lines(session, plan.draft.spec, SGLANG)  # Its line depends on the head, which the rules choose.
    trained = (plan.resumed and TrainedPrompts.in_checkpoint(plan.resumed)) or trained_in_run(session, corpus)
    selection = choose_prompts(session, prompts or held_out_prompts(session, corpus.folder), trained)
    if selection.prompts or selection.seen_left_out:
        logger.info("Evaluation: %d prompts. %s", len(selection.prompts), describe_prompts(selection.facts()))
    if prompts and not plan.resumed:
        selection.require_some()
    return plan, selection, trained


def _may_repeat(config: Config) -> bool:
    """Returns True if there may be a second epoch, as far as that is known before there is a corpus."""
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
    """Returns the seconds that the last save, the export and the evaluation will take."""
    config, seconds = session.config, rehearsal.export_s(session, plan.draft)
    draft = deepcopy(plan.draft).to(session.world.device, session.embedding_and_head.embedding.dtype)
    if selection.prompts:
        evaluations = 2 if config.draft.path else 1  # The starting draft may take the trained one's place.
        seconds += evaluations * rehearsal.evaluation_s(session, draft, selection.prompts, config.eval.all_temperatures)
        rivals = [config.eval.baseline, comparable_start(session), own_head(session, str(session.folder.draft))]
        for rival in filter(None, dict.fromkeys(rivals)):
            seconds += rehearsal.evaluation_s(session, load_to_evaluate(session, rival), selection.prompts, [0])
    return seconds + rehearse(session, draft)
