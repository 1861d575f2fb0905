"""Stores the target's features, for offline training."""

from pathlib import Path

from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.features import filled_cache
from megatron_ext.run.fp8 import adopt_stored_fp8, resolve_fp8
from megatron_ext.run.plan import scale_for
from megatron_ext.run.resolve import provisional_spec, resolve_inputs, resolve_kernels
from megatron_ext.run.session import Session


def cache_features(session: Session) -> Path:
    """Returns the cache's folder."""
    session.backend.reader.check()
    session = resolve_inputs(session)
    spec = provisional_spec(session)
    session = resolve_kernels(session, spec)
    corpus = training_corpus(session, cached_next=True)
    session = adopt_stored_fp8(session, corpus, spec)
    session = resolve_fp8(session, corpus, spec, scale_for(session, corpus, spec))
    return filled_cache(session, corpus, spec).folder
