"""From a model name and a data file to an exported, evaluated draft."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from megatron_ext.evaluation.held_out import evaluation_in_training
from megatron_ext.evaluation.measurements import write_report
from megatron_ext.evaluation.prompts import Selection
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.evaluation.unseen import choose_prompts, eval_prompts, trained_in_run
from megatron_ext.evaluation.wording import describe_prompts
from megatron_ext.monitoring.trackers import Trackers
from megatron_ext.run.assembly import build_trainer
from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.drafts import warn_of_missing_lines
from megatron_ext.run.estimate import dry_run
from megatron_ext.run.features import reason_not_to_cache
from megatron_ext.run.folder import CONFIG, METRICS, VERSIONS
from megatron_ext.run.plan import Plan, begin, plan_training
from megatron_ext.run.record import RunRecord
from megatron_ext.run.resolve import resolve, select_kernels
from megatron_ext.run.session import Session
from megatron_ext.run.settings import checked_origin, tracked_settings
from megatron_ext.stages import Result
from megatron_ext.stages.evaluate import evaluate_draft, find_baseline
from megatron_ext.stages.export import export_checkpoint, write_card_and_report
from megatron_ext.stages.generate import generate
from megatron_ext.training.checkpoint import Checkpoints
from megatron_ext.training.loop import Loop, Saving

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
    evaluation = evaluate_draft(session, str(folder.draft), selection) if selection.prompts else None
    world.by_leader(lambda _: bool(write_card_and_report(session.config, last, record, subject)))
    return Result(folder.draft, evaluation)


def _train(session: Session, checkpoints: Checkpoints) -> tuple[bool, Selection]:
    """Returns whether training is over, and the prompts to evaluate on. What is quick to refuse comes first."""
    spec = resolve(session)
    warn_of_missing_lines(session, spec)
    origin = checked_origin(session)
    prompts = eval_prompts(session)
    if prompts:
        find_baseline(session, str(session.folder.draft))
    select_kernels(session, spec)

    cached_next = not reason_not_to_cache(session, session.config.train.epochs or 1)
    corpus = training_corpus(session, partial(generate, session, cached_next))
    plan = plan_training(session, spec, origin, corpus, checkpoints)
    trained = (plan.resumed and TrainedPrompts.in_checkpoint(plan.resumed)) or trained_in_run(session, corpus)
    selection = choose_prompts(session, prompts, trained)
    if prompts:
        logger.info("Evaluation: %s", describe_prompts(selection.facts()))
    if prompts and not plan.resumed:
        selection.require_some()
    if plan.is_over:
        logger.info("All %d steps are already done.", plan.done)
        return True, selection
    return _take_steps(session, plan, checkpoints, selection, trained), selection


def _take_steps(
    session: Session, plan: Plan, checkpoints: Checkpoints, selection: Selection, trained: TrainedPrompts
) -> bool:
    config, world, folder = session.config, session.world, session.folder
    world.by_leader(lambda _: begin(session, plan, checkpoints))
    logger.info("%s", plan.summary)
    evaluation = evaluation_in_training(session, selection, plan.draft, plan.steps)
    epochs = plan.steps / plan.order.steps_per_epoch
    trainer = build_trainer(session, plan.corpus, plan.draft, plan.steps, epochs, plan.resumed)
    logger.info("Training for %d steps, %d an epoch, on %s.", plan.steps, plan.order.steps_per_epoch, trainer.updater)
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
        ).run()
