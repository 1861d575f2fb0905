"""Stores the target's features, for offline training."""

from functools import partial
from pathlib import Path

from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.features import filled_cache
from megatron_ext.run.fp8 import resolve_fp8
from megatron_ext.run.plan import scale_for
from megatron_ext.run.resolve import provisional_spec, select_kernels
from megatron_ext.run.session import Session
from megatron_ext.stages.generate import generate


def cache_features(session: Session) -> Path:
    """Returns the cache's folder."""
    session.backend.reader.check()
    spec = provisional_spec(session)
    select_kernels(session, spec)
    corpus = training_corpus(session, partial(generate, session, cached_next=True))
    resolve_fp8(session, corpus, spec, scale_for(session, corpus, spec))
    return filled_cache(session, corpus, spec).folder
