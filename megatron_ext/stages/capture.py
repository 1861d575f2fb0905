"""Keeps the hidden states that generation computes, where the run would otherwise have the target read it all again."""

import logging
from collections.abc import Callable, Sequence

from megatron_ext.features.captured import Captured
from megatron_ext.files import digest
from megatron_ext.stages.drafts import draft_spec
from megatron_ext.stages.session import Session
from megatron_ext.stages.teacher import samples_rightly
from megatron_ext.target.decoding import Sampling

logger = logging.getLogger(__name__)


def captured_for(session: Session, taps: Sequence[int]) -> Captured:
    config, dtype = session.config, session.files.dtype(session.world.device.type)
    name = digest([session.states_digest, list(taps), str(dtype), config.data.max_length])
    return Captured(config.features_folder / f"captured-{name}", config.data.max_length)


def taps_to_capture(session: Session, answers: Sampling, cached_next: bool) -> list[int]:
    """The draft's, or none. `cached_next` says that the calling stage will cache the features."""
    config = session.config
    if not (config.features.capture and (cached_next or config.features.cache == "always")):
        return []
    if config.generate.server or config.features.server or session.shards_target:
        return []
    sampled = answers.temperature > 0 or not config.given_sources()
    if config.engine.python and sampled and (answers.min_p > 0 or not samples_rightly(session)):
        logger.info("No features are captured: vLLM would then ignore min_p, and on a CPU sample wrongly.")
        return []
    return draft_spec(session).taps


def served_capture(session: Session, taps: Sequence[int]) -> Callable[[list[int], list[int]], None]:
    """Takes a conversation's tokens just after an answer, and those as of the answer before.

    vLLM computes no state for an answer's last token. Asked again at once, it has all the others in its prefix cache.
    """
    captured, target = captured_for(session, taps), session.engines.served(taps, session.embedding_and_head)

    def capture(tokens: list[int], earlier: list[int]) -> None:
        if captured.has_room:
            captured.add(tokens, target.read(tokens[: session.config.data.max_length]), earlier)

    return capture
