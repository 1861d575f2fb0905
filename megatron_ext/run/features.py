"""Chooses where a run's features come from, and fills their cache."""

import itertools
import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.features.cache import FeatureCache, usable_prefixes
from megatron_ext.features.captured import Captured
from megatron_ext.features.filling import Filler
from megatron_ext.features.source import FeatureSource
from megatron_ext.files import clear_leftovers, digest, gigabytes
from megatron_ext.locks import locked
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import World
from megatron_ext.run.resolve import provisional_spec
from megatron_ext.run.session import Session
from megatron_ext.target.decoding import Sampling

logger = logging.getLogger(__name__)


def feature_source(session: Session, corpus: Corpus, spec: Spec, reused: bool, reserve: int) -> FeatureSource:
    """Returns the cache, filled, or else live features.

    `reserve` is the disk space in bytes that the rest of the run needs.
    """
    reason = _reason_to_stay_live(session, corpus, spec, reused, reserve)
    if reason:
        logger.info("Computing features live: %s.", reason)
        if session.config.features.cache == "auto" and session.config.features.dir is None:  # Nothing will read them.
            captured = captured_for(session, spec.taps)
            session.world.by_leader(lambda _: captured.clear())
        return session.backend.reader.features(corpus, spec.taps, beside_training=True, fp8=_in_fp8(session))
    cache = filled_cache(session, corpus, spec)
    session.backend.reader.release()
    return cache


def is_cached(session: Session, corpus: Corpus, spec: Spec, fp8: bool) -> bool:
    may_cache = session.config.features.cache != "never"
    return may_cache and not _cache(session, corpus, spec, fp8).missing(session.world)


def has_captured(session: Session, spec: Spec) -> bool:
    """Returns True if generation captured hidden states for the cache. Those are never in FP8."""
    captured = captured_for(session, spec.taps)
    return session.config.features.cache != "never" and session.world.by_leader(lambda _: captured.size() > 0)


def _in_fp8(session: Session) -> bool:
    return session.config.target.fp8 is True


def captured_for(session: Session, taps: Sequence[int]) -> Captured:
    config, dtype = session.config, session.files.dtype(session.world.device.type)
    # Nothing is captured under the name for FP8, so exact states never enter such a cache.
    precision = "fp8" if _in_fp8(session) else str(dtype)
    name = digest([session.states_digest, list(taps), precision, config.data.max_length])
    return Captured(config.features_folder / f"captured-{name}", config.data.max_length)


def taps_to_capture(session: Session, answers: Sampling, cached_next: bool) -> list[int]:
    """Returns the draft's auxiliary layers if generation can capture their states for the cache, and else none."""
    config, backend = session.config, session.backend
    is_wanted = config.features.capture and (cached_next or config.features.cache == "always")
    if not is_wanted or _in_fp8(session) or backend.writer is not backend.reader:
        return []
    return provisional_spec(session).taps if backend.writer.can_capture(answers, not config.given_sources()) else []


def _reason_to_stay_live(session: Session, corpus: Corpus, spec: Spec, reused: bool, reserve: int) -> str | None:
    if session.config.features.cache != "auto":
        return reason_not_to_cache(session, reused)
    cache, captured = _cache(session, corpus, spec, _in_fp8(session)), captured_for(session, spec.taps)
    _, needed, free = _survey(session.world, cache, captured)
    if not needed:
        return None
    if reason := reason_not_to_cache(session, reused):
        return f"{reason}. features.cache=always stores them, in {gigabytes(needed)}"
    return None if needed + reserve < free else f"a cache needs {gigabytes(needed)}, and {gigabytes(free)} is free"


def reason_not_to_cache(session: Session, reused: bool) -> str | None:
    """Returns why features won't be cached, as far as that is known before there is a corpus, or None."""
    features = session.config.features
    if features.cache != "auto":
        return "features.cache=never" if features.cache == "never" else None
    if not reused:
        return "a cache might not pay within train.minutes" if session.config.train.minutes else "each is used once"
    if session.backend.reader.is_users:
        return "features.server gives them"
    # A disk needs about 6 GB/s a node to win there, and free space may ignore quotas.
    return "GPUs outrun most disks" if session.world.device.type == "cuda" else None


def _cache(session: Session, corpus: Corpus, spec: Spec, fp8: bool) -> FeatureCache:
    config, dtype = session.config, session.files.dtype(session.world.device.type)
    target, prefixes = session.states_digest, usable_prefixes(corpus, session.files.config)
    root, shard_tokens = config.features_folder, config.features.shard_tokens
    return FeatureCache(root, corpus, target, spec.taps, spec.hidden_size, dtype, shard_tokens, prefixes, fp8)


def _survey(world: World, cache: FeatureCache, captured: Captured) -> tuple[list[int], int, int]:
    """Returns the missing shards, the bytes that they need, and the bytes that are free or will be freed."""
    missing, folder = cache.missing(world), cache.folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = world.by_leader(lambda _: shutil.disk_usage(existing).free + captured.size())
    return missing, sum(map(cache.size, missing)), free


def filled_cache(session: Session, corpus: Corpus, spec: Spec) -> FeatureCache:
    world = session.world
    cache, captured = _cache(session, corpus, spec, _in_fp8(session)), captured_for(session, spec.taps)
    with ExitStack() as held:
        missing, needed, free = _survey(world, cache, captured)
        if missing:  # The runs of a sweep wait for the first to fill it.
            world.by_leader(lambda poll: held.enter_context(locked(cache.folder / "lock", wait=poll)))
            missing, needed, free = _survey(world, cache, captured)
        if not missing:
            logger.info("Using the cached features in %s.", cache.folder)
            return cache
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
    return cache


def _write_shards(session: Session, cache: FeatureCache, corpus: Corpus, spec: Spec, missing: list[int]) -> None:
    world, captured = session.world, captured_for(session, spec.taps)
    wanted = (corpus[index].key for shard in missing for index in cache.conversations(shard))
    all_captured, repeated = world.by_leader(lambda _: captured.survey(wanted))
    if all_captured:
        logger.info("Generation captured them all, so the target reads nothing again.")
    reader, fp8 = session.backend.reader, _in_fp8(session)
    target = None if all_captured else reader.features(corpus, spec.taps, beside_training=False, fp8=fp8)
    head, shard_tokens = session.embedding_and_head.head, session.config.features.shard_tokens
    filler = Filler(cache, corpus, captured, head, target, shard_tokens)
    with world.together() as poll, progress("caching shard", len(cache), len(cache) - len(missing)) as bar:
        for shards in itertools.batched(missing, world.size):
            shard = shards[world.rank] if world.rank < len(shards) else None
            calls = max(map(filler.calls, shards)) if reader.is_sharded else 0
            with world.watchdog():
                filler.fill(shard, calls, world.watchdog.heartbeat)
            mine = [] if shard is None else cache.conversations(shard)
            captured.discard((corpus[index].key for index in mine), but=repeated)
            bar.advance(len(shards))
            poll()
