"""From a model name and a data file to an exported, evaluated draft."""

import gc
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.order import Order
from megatron_ext.data.prompts import Prompt
from megatron_ext.data.summary import count_seen, summarise
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.monitoring.report import write_report
from megatron_ext.monitoring.trackers import Trackers
from megatron_ext.stages import Result
from megatron_ext.stages.assembly import build_trainer
from megatron_ext.stages.cache_features import reason_not_to_cache
from megatron_ext.stages.corpus import training_corpus
from megatron_ext.stages.drafts import draft_from, draft_spec, initial_draft, select_kernels, training_method
from megatron_ext.stages.estimate import dry_run
from megatron_ext.stages.evaluate import eval_prompts, evaluate_draft, find_baseline
from megatron_ext.stages.export import export_checkpoint, write_model_card
from megatron_ext.stages.held_out import SCORE, HeldOut
from megatron_ext.stages.measurements import MEASUREMENTS, set_aside
from megatron_ext.stages.run_folder import describe_run, record_settings, require_same_run
from megatron_ext.stages.session import Session
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from megatron_ext.training.loop import Evaluation, Loop, Saving
from megatron_ext.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(session: Session) -> Result:
    config, world = session.config, session.world
    if config.dry_run:
        dry_run(session)
        return Result(None, None)
    session.lock(config.folder / ".lock")
    prompts = eval_prompts(session)
    if prompts:
        find_baseline(session, str(config.folder / "draft"))  # A mistyped one fails now, and not after training.
    checkpoints = Checkpoints(config.folder / "checkpoints", config.checkpoint.keep)
    if not _train(session, checkpoints, prompts):
        logger.info("Stopped at train.exit_after_steps. The same command goes on.")
        world.by_leader(lambda _: write_report(config.folder))
        return Result(None, None)
    gc.collect()  # The wrappers' hooks hold the optimizer's memory in a cycle.
    newest = checkpoints.newest(world)
    assert newest is not None
    last = world.by_leader(lambda _: checkpoints.to_export(newest))
    folder = world.by_leader(lambda _: export_checkpoint(last, config.folder / "draft"))
    evaluation = evaluate_draft(session, str(folder), prompts) if prompts else None
    world.by_leader(lambda _: write_report(config.folder))
    world.by_leader(lambda _: write_model_card(last, folder, config.eval.num_draft_tokens, evaluation))
    return Result(folder, evaluation)


def _train(session: Session, checkpoints: Checkpoints, prompts: Sequence[Prompt]) -> bool:
    """Returns whether training is over."""
    config, world = session.config, session.world
    spec = draft_spec(session)
    select_kernels(session, spec)
    corpus = training_corpus(session, cached_next=not reason_not_to_cache(session, config.train.epochs or 1))
    counts = corpus.token_counts(spec.target_vocab_size, world)
    draft = initial_draft(session, spec, counts)
    repeats = [source.weight for source in config.training_sources()]
    order = Order(corpus.sources, repeats, config.train.global_batch_size, config.train.seed)
    total = config.train.total_steps(order.steps_per_epoch)
    run = describe_run(session, corpus, draft, total)
    resumed = checkpoints.newest(world)
    world.by_leader(lambda _: _go_on_from(session, resumed, checkpoints, run))
    done = resumed.manifest["step"] if resumed else 0
    if done >= total:
        logger.info("All %d steps are already done.", done)
        return True
    _introduce(session, corpus, counts.supervised, draft, [] if resumed else prompts)
    evaluates = prompts and config.eval.every is not None and config.eval.every <= total
    held_out = HeldOut(session, prompts, spec) if evaluates else None
    if held_out:
        run["scored_by"] = held_out.scored_by
    elif config.train.patience:
        logger.warning("train.patience has no effect, as eval.every is more than the %d steps.", total)
    if (
        resumed and draft.lm_head and config.draft.freeze_head
    ):  # No optimizer holds it, and its source may have changed.
        draft.lm_head.weight.data.view(-1).copy_(resumed.read("weight/draft.lm_head.weight"))
    trainer = build_trainer(session, corpus, draft, total, epochs=total / order.steps_per_epoch)
    if resumed:
        with world.together():
            trainer.load(resumed)
        logger.info("Resumed from %s.", resumed.folder)
    logger.info("Training for %d steps, %d an epoch, on %s.", total, order.steps_per_epoch, trainer.engine)
    with ExitStack() as stack:
        trackers = None
        if world.leads:
            for earlier in filter(Path.exists, map(config.folder.joinpath, MEASUREMENTS)):
                set_aside(earlier)
            trackers = stack.enter_context(closing(Trackers(config.log, config.folder, done, asdict(config))))
        return Loop(
            trainer,
            order,
            config.train,
            config.log,
            write=trackers.write if trackers else lambda _: None,
            saving=Saving(checkpoints, config.checkpoint.every, run, {"vocabulary": draft.vocabulary}),
            traces=config.folder / "traces",
            evaluation=_evaluation(session, held_out, trainer, draft) if held_out else None,
        ).run()


def _go_on_from(session: Session, checkpoint: Checkpoint | None, checkpoints: Checkpoints, run: dict[str, Any]) -> None:
    if checkpoint:
        require_same_run(checkpoint, run)
    checkpoints.tidy(checkpoint.manifest["step"] if checkpoint else 0)
    record_settings(session)


def _introduce(session: Session, corpus: Corpus, counts: np.ndarray, draft: Drafter, prompts: Sequence[Prompt]) -> None:
    sources, tokenizer = session.config.training_sources(), session.files.tokenizer
    logger.info(
        "%s", session.world.by_leader(lambda _: summarise(corpus, counts, draft.vocabulary.numpy(), tokenizer, sources))
    )
    if prompts and (seen := count_seen(prompts, corpus, session.world)):
        logger.warning(
            "%d of %d evaluation prompts are also in the training data, which flatters the draft.", seen, len(prompts)
        )


def _evaluation(session: Session, held_out: HeldOut, trainer: Trainer, draft: Drafter) -> Evaluation:
    def run() -> dict[str, Any]:
        dtype = session.embedding_and_head.embedding.dtype
        weights = {name: weight.to(dtype) for name, weight in trainer.engine.whole_weights()}
        return held_out.measure(draft_from(training_method(session), draft.spec, draft.vocabulary, weights))

    return Evaluation(int(session.config.eval.every or 0), run, SCORE, held_out.scored_by)
