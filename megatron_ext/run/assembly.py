"""Puts a draft, its features and megatron-core together into a trainer."""

import logging
from collections.abc import Iterable

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.task import DraftingTask
from megatron_ext.features.batch import Batch
from megatron_ext.features.source import Sample
from megatron_ext.monitoring.progress import progress
from megatron_ext.monitoring.straggler import StragglerDetector
from megatron_ext.parallel.layouts import Layout
from megatron_ext.parallel.updater import Updater
from megatron_ext.run.drafts import training_method
from megatron_ext.run.features import feature_source
from megatron_ext.run.session import Session
from megatron_ext.training.checkpoint import BYTES_PER_PARAMETER, Checkpoint
from megatron_ext.training.trainer import Trainer

logger = logging.getLogger(__name__)

_LEAST_AGREEMENT = 0.7


def build_trainer(
    session: Session,
    corpus: Corpus,
    draft: Drafter,
    total_steps: int,
    reuses_features: bool,
    resumed: Checkpoint | None = None,
) -> Trainer:
    """Builds the trainer, and loads the `resumed` checkpoint into it. The session's kernels must be resolved."""
    config, world, method = session.config, session.world, training_method(session)
    if resumed and draft.lm_head and config.draft.freeze_head:  # No optimizer holds it, and its source may change.
        draft.lm_head.weight.data.view(-1).copy_(resumed.read("weight/draft.lm_head.weight"))
    checkpoint_bytes = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in draft.parameters())
    reserve = (config.checkpoint.keep + 3) * checkpoint_bytes
    features = feature_source(session, corpus, draft.spec, reuses_features, reserve)
    sample = Sample(features, corpus, world.device)
    _warn_of_foreign_answers(sample.batches(2048))
    if config.draft.path is None:
        with progress("fitting the draft's first weights to the target's states"):
            method.initialise(draft, session.embedding_and_head, sample, config.draft)
    if draft.lm_head:
        draft.lm_head.requires_grad_(not config.draft.freeze_head)
    objective = method.objective(draft, session.embedding_and_head, config.draft)
    task = DraftingTask(objective, corpus, features, world.device, config.train.seed)
    layout = Layout(config.parallel, config.precision, config.optimizer)
    with progress("setting up the optimizer"):
        updater = Updater(objective, layout, world, total_steps, head=draft.heads())
    collective = ["optimizer", *(["target"] if session.backend.reader.is_sharded else [])]
    detector = StragglerDetector(
        world.device, world.hosts, config.log.straggler_threshold, config.log.straggler_patience, collective
    )
    trainer = Trainer(updater, task, corpus, detector, config.train.max_skipped_steps)
    if resumed:
        with world.together():
            trainer.load(resumed)
        logger.info("Resumed from %s.", resumed.folder)
    return trainer


@progress("comparing the answers with the target's")
def _warn_of_foreign_answers(batches: Iterable[Batch]) -> None:
    same = total = 0
    for batch in batches:
        inner = batch.inside_answers()
        same += int((batch.target_states.top[inner] == batch.tokens[inner + 1]).sum())
        total += len(inner)
    if same < _LEAST_AGREEMENT * total:
        logger.warning(
            "The answers are far from what the target would say: it would choose %.0f%% of a sample's tokens. "
            "A draft is better on the target's own, so pass the file as generate.prompts, in a new output_dir.",
            100 * same / total,
        )
