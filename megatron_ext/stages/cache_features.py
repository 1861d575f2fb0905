"""Stores the target's features, and decides whether training should."""

import itertools
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

from megatron_ext.data.corpus import Corpus
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.features.batch import lay_out
from megatron_ext.features.cache import FeatureCache
from megatron_ext.features.live import LiveFeatures, compute_features
from megatron_ext.features.source import FeatureSource
from megatron_ext.files import clear_leftovers, gigabytes
from megatron_ext.locks import locked
from megatron_ext.monitoring.progress import progress
from megatron_ext.stages.corpus import training_corpus
from megatron_ext.stages.drafts import draft_spec, select_kernels
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)


def cache_features(session: Session) -> Path:
    """Returns the cache's folder."""
    spec = draft_spec(session)
    select_kernels(session, spec)
    corpus = training_corpus(session)
    cache = _cache(session, corpus, spec)
    _fill(session, cache, corpus, spec)
    return cache.folder


def feature_source(session: Session, corpus: Corpus, spec: Spec, epochs: float, reserve: int) -> FeatureSource:
    """`reserve` is the bytes of disk that the rest of the run needs."""
    reason = _reason_to_stay_live(session, corpus, spec, epochs, reserve)
    if reason:
        logger.info("Computing features live: %s.", reason)
        return LiveFeatures(session.target(spec.taps))
    cache = _cache(session, corpus, spec)
    _fill(session, cache, corpus, spec)
    session.release_target()
    return cache


def _reason_to_stay_live(session: Session, corpus: Corpus, spec: Spec, epochs: float, reserve: int) -> str | None:
    mode = session.config.features.cache
    if mode != "auto":
        return "features.cache=never" if mode == "never" else None
    cache = _cache(session, corpus, spec)
    _, needed, free = session.world.by_leader(lambda _: _survey(cache))
    if not needed:
        return None
    if epochs <= 1:
        return "each is used once"
    if session.world.device.type == "cuda":  # It takes about 4 GB/s a node to win, and free space may ignore quotas.
        return f"GPUs outrun most disks. features.cache=always stores them, in {gigabytes(needed)}"
    return None if needed + reserve < free else f"a cache needs {gigabytes(needed)}, and {gigabytes(free)} is free"


def _cache(session: Session, corpus: Corpus, spec: Spec) -> FeatureCache:
    config, dtype = session.config, session.files.dtype(session.world.device.type)
    target = session.target_fingerprint
    return FeatureCache(
        config.features_folder, corpus, target, spec.taps, spec.hidden_size, dtype, config.features.shard_tokens
    )


def _survey(cache: FeatureCache) -> tuple[list[int], int, int]:
    """The missing shards, the bytes that they need, and the bytes free."""
    missing, folder = cache.missing(), cache.folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return missing, sum(map(cache.size, missing)), shutil.disk_usage(existing).free


def _fill(session: Session, cache: FeatureCache, corpus: Corpus, spec: Spec) -> None:
    world = session.world
    with ExitStack() as held:
        if world.by_leader(lambda _: cache.missing()):  # The runs of a sweep wait for the first to fill it.
            world.by_leader(lambda poll: held.enter_context(locked(cache.folder / "lock", wait=poll)))
        missing, needed, free = world.by_leader(lambda _: _survey(cache))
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
        target = session.target(spec.taps)
        with world.together() as poll, progress("caching shard", len(cache), len(cache) - len(missing)) as bar:
            for shards in itertools.batched(missing, world.size):
                # A rank with no shard left still reads one token, since a sharded target needs every rank.
                mine = cache.conversations(shards[world.rank]) if world.rank < len(shards) else range(0)
                with world.watchdog():
                    features = compute_features(target, lay_out([corpus[index] for index in mine]).to(world.device))
                    if mine:
                        cache.write(shards[world.rank], features)
                bar.advance(len(shards))
                poll()
    logger.info("Cached the features of %d conversations.", len(corpus))
