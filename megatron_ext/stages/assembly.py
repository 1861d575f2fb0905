"""Puts a draft, its features and megatron-core together into a trainer."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from megatron_ext.data.corpus import Corpus
from megatron_ext.eagle3.batch import Batch, Features, lay_out
from megatron_ext.eagle3.copying import SAMPLE_TOKENS_PER_WIDTH, start_copying
from megatron_ext.eagle3.draft import Draft
from megatron_ext.eagle3.features import FeatureCache, agreement, compute_features
from megatron_ext.eagle3.objective import Objective
from megatron_ext.eagle3.task import Eagle3Task
from megatron_ext.monitoring.straggler import StragglerDetector
from megatron_ext.parallel.engine import Engine
from megatron_ext.parallel.layouts import Layout
from megatron_ext.stages.cache_features import feature_source
from megatron_ext.stages.session import Session
from megatron_ext.target.model import Target
from megatron_ext.training.trainer import Trainer

logger = logging.getLogger(__name__)

_LEAST_AGREEMENT = 0.7


def build_trainer(session: Session, corpus: Corpus, draft: Draft, total_steps: int, epochs: float) -> Trainer:
    config, world = session.config, session.world
    checkpoint_bytes = 12 * sum(parameter.numel() for parameter in draft.parameters())
    features = feature_source(session, corpus, draft.spec, epochs, (config.checkpoint.keep + 3) * checkpoint_bytes)
    if isinstance(features, FeatureCache):
        session.release_target()
    _warn_of_foreign_answers(_sample(corpus, features, tokens=2048))
    if config.draft.attention_init == "copying" and config.draft.path is None:
        sample = _sample(corpus, features, SAMPLE_TOKENS_PER_WIDTH * draft.spec.hidden_size)
        pairs = ((batch.tokens.to(world.device), found.taps.to(world.device)) for batch, found in sample)
        start_copying(draft.to(world.device), session.embedding_and_head.embedding, pairs)
    objective = Objective(draft, session.embedding_and_head, config.draft)
    task = Eagle3Task(objective, corpus, features, world.device, config.train.seed)
    layout = Layout(config.parallel, config.precision, config.optimizer)
    engine = Engine(objective, layout, world, total_steps, head=draft.lm_head)
    collective = ["optimizer", *(["target"] if session.shards_target else [])]
    detector = StragglerDetector(
        world.device, world.hosts, config.log.straggler_threshold, config.log.straggler_patience, collective
    )
    return Trainer(engine, task, corpus, detector, config.train.max_skipped_steps)


def _sample(corpus: Corpus, features: FeatureCache | Target, tokens: int) -> Iterator[tuple[Batch, Features]]:
    """Conversations from all over the corpus, until there are that many tokens. The same on every rank."""
    for index in np.random.default_rng(0).permutation(len(corpus)).tolist():
        batch = lay_out([corpus[index]])
        if isinstance(features, FeatureCache):
            yield batch, features.read([index])
        else:
            yield batch, compute_features(features, batch.to(features.device))
        if (tokens := tokens - len(batch.tokens)) <= 0:
            return


def _warn_of_foreign_answers(sample: Iterable[tuple[Batch, Features]]) -> None:
    same, total = np.sum([agreement(batch, found.top.cpu()) for batch, found in sample], axis=0)
    if same < _LEAST_AGREEMENT * total:
        logger.warning(
            "The answers are far from what the target would say: it would choose %.0f%% of a sample's tokens. "
            "A draft is better on the target's own, so pass the file as generate.prompts and not as data.train.",
            100 * same / total,
        )
