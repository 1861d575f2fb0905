"""The vocabulary of a run that starts from a draft: that draft's, or with `draft.vocab_size`, chosen from the data."""

import logging
from dataclasses import replace

import numpy as np

from megatron_ext.drafting.new_vocabulary import follow_counts, weights_for
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.files import digest
from megatron_ext.run.session import Session

logger = logging.getLogger(__name__)


def with_vocabulary_size[S: Spec](session: Session, spec: S) -> S:
    """Returns the starting draft's `spec` with this run's vocabulary size. A resumed run keeps its size."""
    config, whole = session.config, spec.target_vocab_size
    if session.resumed_run:
        return replace(spec, vocab_size=session.resumed_run.spec["vocab_size"])
    if config.is_open("draft.vocab_size"):
        return spec
    size = min(config.draft.vocab_size or whole, whole)
    require(
        size == spec.vocab_size or getattr(spec, "own_head", True),
        f"draft.vocab_size={size}, but {config.draft.path} reads the target's whole head. Leave draft.vocab_size out.",
    )
    return replace(spec, vocab_size=size)


def with_vocabulary(session: Session, start: Drafter, spec: Spec, counts: np.ndarray) -> Drafter:
    """Returns the starting draft with this run's vocabulary, the same on every rank.

    `counts` says how often each token is supervised in the corpus.
    """
    if session.resumed_run:
        is_kept = session.resumed_run.vocabulary_digest == digest(start.vocabulary.tolist())
    else:
        is_kept = session.config.is_open("draft.vocab_size")
    vocabulary = start.vocabulary if is_kept else follow_counts(start.vocabulary, counts, spec.vocab_size)
    if vocabulary.equal(start.vocabulary):
        return start
    added = len(np.setdiff1d(vocabulary.numpy(), start.vocabulary.numpy()))
    logger.info("The vocabulary follows the data: %d of its %d tokens are new.", added, len(vocabulary))
    head = session.embedding_and_head.head
    changed = session.world.by_leader(lambda _: weights_for(start, spec, vocabulary, head))
    return start.from_weights(spec, vocabulary, start.state_dict() | changed)
