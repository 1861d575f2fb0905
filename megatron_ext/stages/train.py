"""From a model name and a data file to an exported, evaluated draft."""

import copy
import gc
import logging
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from megatron_ext.config import Config
from megatron_ext.errors import require
from megatron_ext.evaluation import rehearsal
from megatron_ext.evaluation.answers import answer_prompts
from megatron_ext.evaluation.held_out import evaluation_in_training, replayed_answers
from megatron_ext.evaluation.measurements import write_report
from megatron_ext.evaluation.prompts import Selection
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.evaluation.unseen import choose_prompts, eval_prompts, held_out_prompts, trained_in_run
from megatron_ext.evaluation.wording import describe_prompts
from megatron_ext.monitoring.trackers import Trackers
from megatron_ext.run import budget
from megatron_ext.run.assembly import build_trainer
from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.drafts import warn_of_missing_lines
from megatron_ext.run.dry_run import dry_run
from megatron_ext.run.features import reason_not_to_cache
from megatron_ext.run.folder import CONFIG, METRICS, VERSIONS
from megatron_ext.run.plan import Plan, begin, plan_training
from megatron_ext.run.record import RunRecord
from megatron_ext.run.resolve import outline, select_kernels
from megatron_ext.run.session import Session
from megatron_ext.run.settings import checked_origin, tracked_settings
from megatron_ext.stages import Result
from megatron_ext.stages.evaluate import evaluate_draft, find_baseline, load_to_evaluate
from megatron_ext.stages.export import export_checkpoint, write_card_and_report
from megatron_ext.stages.generate import generate
from megatron_ext.training.checkpoint import Checkpoints
from megatron_ext.training.loop import Loop, Saving
from megatron_ext.training.pace import Pace

logger = logging.getLogger(__name__)


def train(session: Session) -> Result:
    world, folder = session.world, session.folder
    if session.config.dry_run:
        dry_run(session)
        return Result(None, None)
    session.lock(folder.lock)
    world.by_leader(lambda _: folder.claim_export([CONFIG, VERSIONS, METRICS], session.config.inputs("train")))
    session.backend.reader.check()
    checkpoints = Checkpoints(folder.checkpoints, session.config.checkpoint.keep)

    is_over, selection = _train(session, checkpoints)
    if not is_over:
        logger.info("Stopped at train.exit_after_steps. The same command goes on.")
        world.by_leader(lambda _: write_report(folder, {}))
        return Result(None, None)
    gc.collect()  # The wrappers' hooks hold the optimizer's memory in a cycle.

    newest = checkpoints.newest(world)
    assert newest is not None
    last = world.by_leader(lambda _: checkpoints.to_export(newest))
    record = RunRecord.of(last)
    subject = world.by_leader(lambda _: export_checkpoint(last, record, folder))
    answer = replayed_answers if session.config.train.minutes else answer_prompts
    evaluation = evaluate_draft(session, str(folder.draft), selection, answer) if selection.prompts else None
    world.by_leader(lambda _: bool(write_card_and_report(session.config, last, record, subject)))
    return Result(folder.draft, evaluation)


def _train(session: Session, checkpoints: Checkpoints) -> tuple[bool, Selection]:
    """Returns whether training is over, and the prompts to evaluate on. What is quick to refuse comes first."""
    spec = outline(session)
    warn_of_missing_lines(session, spec)
    origin = checked_origin(session)
    prompts = eval_prompts(session)
    find_baseline(session, str(session.folder.draft))
    if session.config.trains_on_generated:
        select_kernels(session, spec)

    cached_next = not reason_not_to_cache(session, reused=_may_repeat(session.config))
    corpus = training_corpus(
        session, partial(generate, session, cached_next, budget.time_at(session, budget.GENERATING))
    )
    plan = plan_training(session, origin, corpus, checkpoints)
    trained = (plan.resumed and TrainedPrompts.in_checkpoint(plan.resumed)) or trained_in_run(session, corpus)
    selection = choose_prompts(session, prompts or held_out_prompts(session, corpus.folder), trained)
    if selection.prompts or selection.seen_left_out:
        logger.info("Evaluation: %d prompts. %s", len(selection.prompts), describe_prompts(selection.facts()))
    if prompts and not plan.resumed:
        selection.require_some()
    if plan.is_over:
        logger.info("All %d steps are already done.", plan.done)
        return True, selection
    return _take_steps(session, plan, checkpoints, selection, trained), selection


def _may_repeat(config: Config) -> bool:
    """Whether there may be a second epoch, as far as that is known before there is a corpus."""
    if "train.epochs" in config.pending():
        return not config.train.max_steps
    return (config.train.epochs or 1) > 1


def _take_steps(
    session: Session, plan: Plan, checkpoints: Checkpoints, selection: Selection, trained: TrainedPrompts
) -> bool:
    config, world, folder = session.config, session.world, session.folder
    world.by_leader(lambda _: begin(session, plan, checkpoints))
    logger.info("%s", plan.summary)
    evaluation = evaluation_in_training(session, selection, plan.draft, plan.steps)
    ending_s = _rehearse_ending(session, plan, selection) if config.train.minutes and not plan.resumed else None
    trainer = build_trainer(session, plan.corpus, plan.draft, plan.steps, plan.reuses_features, plan.resumed)
    pace = None if ending_s is None else _pace(session, plan, ending_s)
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


def _rehearse_ending(session: Session, plan: Plan, selection: Selection) -> float:
    """The seconds that the last save, the export and the evaluation will take."""
    config, seconds = session.config.eval, rehearsal.export_s(session, plan.draft)
    if selection.prompts:
        draft = copy.deepcopy(plan.draft).to(session.world.device, session.embedding_and_head.embedding.dtype)
        seconds += rehearsal.evaluation_s(session, draft, selection.prompts, config.all_temperatures)
    if selection.prompts and config.baseline:
        seconds += rehearsal.evaluation_s(session, load_to_evaluate(session, config.baseline), selection.prompts, [0])
    return seconds


def _pace(session: Session, plan: Plan, ending_s: float) -> Pace:
    config, left = session.config.train, budget.seconds_left(session)
    require(
        left > ending_s,
        f"train.minutes={config.minutes:g} leaves no time to train: getting ready took "
        f"{time.monotonic() - session.started:.0f} s, and the export and the evaluation need {ending_s:.0f} s. "
        "Raise it. The tokens, features and answers so far are kept.",
    )
    return Pace(time.monotonic() + left - ending_s, config.most_steps(plan.order.steps_per_epoch))
