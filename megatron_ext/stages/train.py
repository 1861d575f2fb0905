"""From a model name and a data file to an exported, evaluated draft."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import numpy as np

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.order import Order
from megatron_ext.data.summary import summarise
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.report import describe_prompts
from megatron_ext.evaluation.measurements import write_report
from megatron_ext.evaluation.prompts import Prompt, Selection
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.files import differences
from megatron_ext.monitoring.trackers import Trackers
from megatron_ext.run.folder import CONFIG, EVALUATION, METRICS, SPEEDUP, VERSIONS
from megatron_ext.run.record import RunRecord
from megatron_ext.stages import Result
from megatron_ext.stages.assembly import build_trainer
from megatron_ext.stages.cache_features import reason_not_to_cache
from megatron_ext.stages.corpus import training_corpus
from megatron_ext.stages.drafts import draft_from, draft_spec, initial_draft, select_kernels, training_method
from megatron_ext.stages.estimate import dry_run
from megatron_ext.stages.evaluate import eval_prompts, evaluate_draft, find_baseline
from megatron_ext.stages.export import export_checkpoint, write_card_and_report
from megatron_ext.stages.held_out import SCORE, HeldOut
from megatron_ext.stages.run_folder import describe_run, origin_of, shaping_settings, tracked_settings, write_settings
from megatron_ext.stages.seen import choose_prompts, trained_in_run
from megatron_ext.stages.session import Session
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from megatron_ext.training.loop import Evaluation, Loop, Saving
from megatron_ext.training.trainer import Position, Trainer

logger = logging.getLogger(__name__)


def train(session: Session) -> Result:
    world, folder = session.world, session.folder
    if session.config.dry_run:
        dry_run(session)
        return Result(None, None)
    session.lock(folder.lock)
    world.by_leader(lambda _: folder.claim_export([CONFIG, VERSIONS, METRICS], session.config.inputs("train")))
    prompts = eval_prompts(session)
    if prompts:
        find_baseline(session, str(folder.draft))  # A mistyped one fails now, and not after training.
    checkpoints = Checkpoints(folder.checkpoints, session.config.checkpoint.keep)
    is_over, selection = _train(session, checkpoints, prompts)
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


def _train(session: Session, checkpoints: Checkpoints, prompts: list[Prompt]) -> tuple[bool, Selection]:
    """Returns whether training is over, and the prompts to evaluate on."""
    spec = draft_spec(session)
    config, world, folder = session.config, session.world, session.folder
    origin = origin_of(session)
    if session.begun:
        session.begun.require_same_start(shaping_settings(session), origin, folder)
    select_kernels(session, spec)
    corpus = training_corpus(session, cached_next=not reason_not_to_cache(session, config.train.epochs or 1))
    counts = corpus.token_counts(spec.target_vocab_size, world)
    draft = initial_draft(session, spec, counts)
    repeats = [source.weight for source in config.training_sources()]
    order = Order(corpus.sources, repeats, config.train.global_batch_size, config.train.seed)
    total = config.train.total_steps(order.steps_per_epoch)
    record = describe_run(session, origin, corpus, draft, total)
    resumed = checkpoints.newest(world)
    done, is_over = resumed.step if resumed else 0, bool(resumed and _is_over(resumed, total, config.train.patience))
    if resumed:
        record = RunRecord.of(resumed).continued_as(record, done, is_over, folder)
    trained = (resumed and TrainedPrompts.in_checkpoint(resumed)) or trained_in_run(session, corpus)
    selection = choose_prompts(session, prompts, trained)
    if prompts:
        logger.info("Evaluation: %s", describe_prompts(selection.facts()))
    if prompts and not resumed:
        selection.require_some()
    if is_over:
        logger.info("All %d steps are already done.", done)
        return True, selection
    world.by_leader(lambda _: _begin(session, checkpoints, record, done))
    _introduce(session, corpus, counts.supervised, draft)
    evaluates = selection.prompts and config.eval.every is not None and config.eval.every <= total
    held_out = HeldOut(session, selection, spec) if evaluates else None
    contents = asdict(record)
    if held_out:
        contents["scored_by"] = held_out.scored_by
    elif config.train.patience:
        logger.warning("train.patience has no effect, as nothing is evaluated within the %d steps.", total)
    if resumed and draft.lm_head and config.draft.freeze_head:
        # No optimizer holds it, and its source may have changed.
        draft.lm_head.weight.data.view(-1).copy_(resumed.read("weight/draft.lm_head.weight"))
    trainer = build_trainer(session, corpus, draft, total, epochs=total / order.steps_per_epoch)
    if resumed:
        with world.together():
            trainer.load(resumed)
        logger.info("Resumed from %s.", resumed.folder)
    logger.info("Training for %d steps, %d an epoch, on %s.", total, order.steps_per_epoch, trainer.engine)
    tensors = {"vocabulary": draft.vocabulary, **trained.for_checkpoint()}
    with ExitStack() as stack:
        trackers = None
        if world.leads:
            trackers = stack.enter_context(closing(Trackers(config.log, folder.path, done, tracked_settings(config))))
        loop = Loop(
            trainer,
            order,
            config.train,
            config.log,
            write=trackers.write if trackers else lambda _: None,
            saving=Saving(checkpoints, config.checkpoint.every, contents, tensors),
            traces=folder.traces,
            evaluation=_evaluation(session, held_out, trainer, draft) if held_out else None,
        )
        return loop.run(), selection


def _is_over(checkpoint: Checkpoint, total_steps: int, patience: int | None) -> bool:
    position = Position(**checkpoint.manifest["position"])
    has_stalled = checkpoint.manifest.get("stalled") and patience and position.stalls(position.scored_by) >= patience
    return bool(has_stalled) or checkpoint.step >= total_steps


def _begin(session: Session, checkpoints: Checkpoints, record: RunRecord, step: int) -> None:
    """Makes the folder ready for the steps after `step`."""
    folder = session.folder
    checkpoints.tidy(step)
    write_settings(session, record)
    if step == 0:
        folder.write(METRICS, "")
    elif record.changes and (change := record.changes[-1]).last_step == step:
        now = {key: record.settings[key] for key in change.settings}
        logger.warning("The run goes on with other settings: %s.", differences(change.settings, now))
    for name in (EVALUATION, SPEEDUP):
        if (folder / name).exists():
            folder.set_aside(name, "is of an earlier draft")


def _introduce(session: Session, corpus: Corpus, counts: np.ndarray, draft: Drafter) -> None:
    sources, tokenizer = session.config.training_sources(), session.files.tokenizer
    logger.info(
        "%s", session.world.by_leader(lambda _: summarise(corpus, counts, draft.vocabulary.numpy(), tokenizer, sources))
    )


def _evaluation(session: Session, held_out: HeldOut, trainer: Trainer, draft: Drafter) -> Evaluation:
    def run() -> dict[str, Any]:
        dtype = session.embedding_and_head.embedding.dtype
        weights = {name: weight.to(dtype) for name, weight in trainer.engine.whole_weights()}
        return held_out.measure(draft_from(training_method(session), draft.spec, draft.vocabulary, weights))

    return Evaluation(int(session.config.eval.every or 0), run, SCORE, held_out.scored_by)
