"""Stores the target's features, and decides whether training should."""

import itertools
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

from megatron_ext.data.corpus import Corpus
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.features.cache import FeatureCache
from megatron_ext.features.captured import Captured
from megatron_ext.features.source import FeatureSource
from megatron_ext.files import clear_leftovers, gigabytes
from megatron_ext.locks import locked
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import World
from megatron_ext.stages.capture import captured_for
from megatron_ext.stages.corpus import training_corpus
from megatron_ext.stages.drafts import draft_spec, select_kernels
from megatron_ext.stages.session import Session
from megatron_ext.stages.teacher import live_source

logger = logging.getLogger(__name__)


def cache_features(session: Session) -> Path:
    """Returns the cache's folder."""
    spec = draft_spec(session)
    select_kernels(session, spec)
    corpus = training_corpus(session, cached_next=True)
    cache = _cache(session, corpus, spec)
    _fill(session, cache, corpus, spec)
    return cache.folder


def feature_source(session: Session, corpus: Corpus, spec: Spec, epochs: float, reserve: int) -> FeatureSource:
    """`reserve` is the bytes of disk that the rest of the run needs."""
    reason = _reason_to_stay_live(session, corpus, spec, epochs, reserve)
    if reason:
        logger.info("Computing features live: %s.", reason)
        if session.config.features.cache == "auto" and session.config.features.dir is None:  # Nothing will want them.
            captured = captured_for(session, spec.taps)
            session.world.by_leader(lambda _: captured.clear())
        return live_source(session, corpus, spec.taps, beside_training=True)
    cache = _cache(session, corpus, spec)
    _fill(session, cache, corpus, spec)
    session.release_target()
    return cache


def _reason_to_stay_live(session: Session, corpus: Corpus, spec: Spec, epochs: float, reserve: int) -> str | None:
    if session.config.features.cache != "auto":
        return reason_not_to_cache(session, epochs)
    cache, captured = _cache(session, corpus, spec), captured_for(session, spec.taps)
    _, needed, free = _survey(session.world, cache, captured)
    if not needed:
        return None
    if reason := reason_not_to_cache(session, epochs):
        return f"{reason}. features.cache=always stores them, in {gigabytes(needed)}"
    return None if needed + reserve < free else f"a cache needs {gigabytes(needed)}, and {gigabytes(free)} is free"


def reason_not_to_cache(session: Session, epochs: float) -> str | None:
    """As far as that is known before there is data."""
    features = session.config.features
    if features.cache != "auto":
        return "features.cache=never" if features.cache == "never" else None
    if epochs <= 1:
        return "each is used once"
    if features.server:
        return "features.server gives them"
    # A disk needs about 4 GB/s a node to win there, and free space may ignore quotas.
    return "GPUs outrun most disks" if session.world.device.type == "cuda" else None


def _cache(session: Session, corpus: Corpus, spec: Spec) -> FeatureCache:
    config, dtype = session.config, session.files.dtype(session.world.device.type)
    target = session.states_digest
    return FeatureCache(
        config.features_folder, corpus, target, spec.taps, spec.hidden_size, dtype, config.features.shard_tokens
    )


def _survey(world: World, cache: FeatureCache, captured: Captured) -> tuple[list[int], int, int]:
    """The missing shards, the bytes that they need, and the bytes that are free or will be freed."""
    missing, folder = cache.missing(world), cache.folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = world.by_leader(lambda _: shutil.disk_usage(existing).free + captured.size())
    return missing, sum(map(cache.size, missing)), free


def _fill(session: Session, cache: FeatureCache, corpus: Corpus, spec: Spec) -> None:
    world, captured = session.world, captured_for(session, spec.taps)
    with ExitStack() as held:
        missing, needed, free = _survey(world, cache, captured)
        if missing:  # The runs of a sweep wait for the first to fill it.
            world.by_leader(lambda poll: held.enter_context(locked(cache.folder / "lock", wait=poll)))
            missing, needed, free = _survey(world, cache, captured)
        if not missing:
            logger.info("Using the cached features in %s.", cache.folder)
            return
        logger.info("Caching features in %s: %s more, with %s free.", cache.folder, gigabytes(needed), gigabytes(free))
        require(
            needed < free,
            f"The features need {gigabytes(needed)}, and only {gigabytes(free)} is free at {cache.folder}. "
            "Point features.dir at a bigger disk, or train with features.cache=never.",
        )
        world.by_leader(lambda _: clear_leftovers(cache.folder))
        _write_shards(session, cache, corpus, spec, missing)
        world.by_leader(lambda _: captured.clear())
    logger.info("Cached the features of %d conversations.", len(corpus))


def _write_shards(session: Session, cache: FeatureCache, corpus: Corpus, spec: Spec, missing: list[int]) -> None:
    world, captured = session.world, captured_for(session, spec.taps)
    wanted = (corpus[index].tokens for shard in missing for index in cache.conversations(shard))
    all_captured, repeated = world.by_leader(lambda _: captured.survey(wanted))
    if all_captured:
        logger.info("Generation captured them all, so the target reads nothing again.")
    target = None if all_captured else live_source(session, corpus, spec.taps, beside_training=False)
    head = session.embedding_and_head.head
    with world.together() as poll, progress("caching shard", len(cache), len(cache) - len(missing)) as bar:
        for shards in itertools.batched(missing, world.size):
            # A rank with no shard left still reads one token, since a sharded target needs every rank.
            mine = cache.conversations(shards[world.rank]) if world.rank < len(shards) else range(0)
            with world.watchdog():
                if features := captured.features(corpus, mine, head, target):
                    cache.write(shards[world.rank], features)
            captured.discard((corpus[index].tokens for index in mine), but=repeated)
            bar.advance(len(shards))
            poll()
