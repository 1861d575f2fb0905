"""The tokenised conversations that training and feature caching start from."""

import logging
from pathlib import Path

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.prepare import prepare_corpus
from megatron_ext.locks import locked
from megatron_ext.parallel.world import Poll
from megatron_ext.stages.generate import generate
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)


def training_corpus(session: Session) -> Corpus:
    """With no `data.train`, the target writes it first."""
    config, chat = session.config, session.chat
    if config.trains_on_generated:
        logger.info("With no data.train of yours, the target writes the conversations (see the generate keys).")
        generate(session)
    sources = config.training_sources()

    def prepare(poll: Poll) -> Path:
        with locked(config.cache_folder / "lock", wait=poll):
            return prepare_corpus(sources, chat, config.data, config.cache_folder, poll)

    return Corpus(session.world.by_leader(prepare))
