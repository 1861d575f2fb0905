"""The prompts of `generate`, read and checked before any is answered."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from megatron_ext.data.corpus.prepare import images_key
from megatron_ext.data.reading.messages import Conversation, image_parts
from megatron_ext.data.reading.prompts import read_located
from megatron_ext.data.reading.records import source_digest
from megatron_ext.errors import require
from megatron_ext.files import digest
from megatron_ext.generation.dialogue import SELF_WRITTEN, Dialogue
from megatron_ext.generation.journal import PROMPTS, Journal
from megatron_ext.generation.limits import Limits
from megatron_ext.generation.sampling import FROM_THE_MODEL, Samplings
from megatron_ext.generation.spool import Spool
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import Poll
from megatron_ext.run.session import Session

logger = logging.getLogger(__name__)

_MOST_NAMED = 10


@progress("reading the prompts")
def claim_prompts(session: Session, journal: Journal, samplings: Samplings, model: dict[str, Any], poll: Poll) -> Spool:
    """Reads every prompt before any is answered, so that a broken one costs no GPU time."""
    config, chat = session.config, session.chat
    contents = [source_digest(source, config.digests_folder) for source in config.given_sources()]
    reading = [chat.fingerprint, chat.circumstances, config.data.max_record_chars, config.data.on_bad_record]
    reading += images_key(config.given_sources(), chat, config.data, config.digests_folder)
    key = digest([contents or config.generate.num_prompts, reading])
    prompts = Spool.of(journal.folder, key, lambda: _read_prompts(session, poll))
    require(prompts.count, "There are no prompts to answer in generate.prompts.")
    shaping = ("max_new_tokens", "max_prompt_tokens", "temperature", "top_p")
    settings = {
        "target.name": config.target.name,
        "train.seed": config.train.seed,
        PROMPTS: f"{prompts.count} with digest {prompts.digest}",
        "the chat template": session.chat.fingerprint,
        **{f"generate.{key}": getattr(config.generate, key) for key in shaping},
        **{f"generate.{key}": getattr(samplings.answers, key) for key in FROM_THE_MODEL},
    }
    if prompts.has_images and chat.images:
        settings["the processor and data.processor_args"] = chat.images.fingerprint
    journal.claim(settings, model, config.folder, lambda: prompts.dialogues(range(prompts.count), config.train.seed))
    return prompts


def _read_prompts(session: Session, poll: Poll) -> Iterator[Dialogue]:
    config = session.config
    if not config.given_sources():
        session.chat.user_opening()
        for index in range(config.generate.num_prompts):
            yield Dialogue(index, 0, Conversation(group=SELF_WRITTEN), needs_prompt=True)
            if index % 1024 == 0:
                poll()

    def convert(conversation: Conversation) -> Dialogue:
        dialogue = Dialogue(0, 0, conversation)
        session.chat.request_text(dialogue.last_request, conversation)
        if len(image_parts(conversation.messages)) > len(image_parts(dialogue.last_request)):  # In a later turn.
            session.chat.request_text(conversation.messages, conversation)
        return dialogue

    for where, dialogue in read_located(config.given_sources(), config.data, convert, poll):
        dialogue.where = where
        yield dialogue


@progress("tokenising the prompts")
def prompt_lengths(session: Session, prompts: Spool, poll: Poll) -> np.ndarray:
    def measure(dialogue: Dialogue) -> int:
        if dialogue.index % 1024 == 0:
            poll()
        return 0 if dialogue.needs_prompt else len(session.chat.request(dialogue.messages, dialogue.given))

    return prompts.lengths(measure)


def name_too_long(prompts: Spool, lengths: np.ndarray, limits: Limits) -> None:
    """Warns of prompts that are too long, which are left out. Raises if more than half of the prompts are."""
    too_long = np.flatnonzero(lengths >= limits.prompt)
    named = [
        f"{dialogue.where or f'prompt {dialogue.index + 1}'} ({lengths[dialogue.index]:,} tokens)"
        for dialogue in prompts.dialogues(too_long[:_MOST_NAMED].tolist(), 0)
    ]
    more = ", and more" if len(too_long) > len(named) else ""
    found = f"{len(too_long):,} of {prompts.count:,} prompts leave no room for an answer in {limits}: "
    found += f"{'; '.join(named)}{more}."
    advice = "Shorten them" if limits.prompt == limits.context else "Raise data.max_length, shorten them"
    require(2 * len(too_long) <= prompts.count, f"{found} {advice} or remove them.")
    if named:
        logger.warning("%s They are left out.", found)
