"""Has the target write conversations to train on."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.data.messages import Conversation
from megatron_ext.data.prompts import read_conversations
from megatron_ext.data.records import source_digest
from megatron_ext.errors import require
from megatron_ext.files import digest
from megatron_ext.generation.client import Unanswered
from megatron_ext.generation.dialogue import SELF_WRITTEN, Dialogue
from megatron_ext.generation.journal import PROMPTS, REVISION, WEIGHTS, Journal
from megatron_ext.generation.local import LocalModel
from megatron_ext.generation.sampling import FROM_THE_MODEL, Samplings, samplings_for
from megatron_ext.generation.server import RemoteModel
from megatron_ext.generation.spool import Spool
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import Poll
from megatron_ext.serving.process import MODEL_NAME
from megatron_ext.stages.capture import captured_for, served_capture, taps_to_capture
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)


def generate(session: Session, cached_next: bool = False) -> Path:
    """Returns the file of conversations. Does only what earlier calls with the same settings left undone.

    `cached_next` says that the caller will cache their features, which are then captured.
    """
    config, world = session.config, session.world
    journal = Journal(config.generated_file, config.cache_folder / "digests")
    session.lock(journal.folder / "lock")
    samplings = samplings_for(config.generate, session.files.folder, session.stop_ids, session.chat)
    model = _known_of_model(session)
    prompts = world.by_leader(lambda poll: _claim(session, journal, samplings, model, poll))
    total = prompts.count
    published = world.by_leader(lambda _: journal.output.exists())
    if published:
        skips = (config.generate.server or config.engine.python) and config.data.on_bad_record == "skip"
        if not (skips and world.by_leader(lambda _: journal.may_add(total))):
            logger.info("Using the conversations already generated in %s.", journal.output)
            return journal.output
        logger.info("Asking again for the prompts that %s lacks.", journal.output)
    _answer(
        session,
        _model(session, samplings, taps_to_capture(session, samplings.answers, cached_next)),
        journal,
        prompts,
        optional=published,
    )
    written, cut_off = world.by_leader(lambda poll: journal.publish(total, poll))
    logger.info("Wrote %d conversations of %d to %s. %d answers are cut off.", written, total, journal.output, cut_off)
    return journal.output


def _answer(
    session: Session, model: LocalModel | RemoteModel, journal: Journal, prompts: Spool, optional: bool
) -> None:
    """Journals an answer to each prompt that has none. If those are `optional`, the server may be gone."""
    world, remote = session.world, isinstance(model, RemoteModel)
    files = world.by_leader(lambda _: journal.files())
    with world.together() as poll:
        seen = journal.finished(files[world.rank :: world.size], prompts.count, poll)
    pending = np.flatnonzero(world.total(seen) == 0)
    # The ranks of a sharded target must make the same calls, and one client can keep a user's server busy.
    sharers = 1 if session.shards_target or session.config.generate.server else world.size
    at_once = 1 if remote else session.config.generate.batch_size
    mine = prompts.dialogues(map(int, pending[world.rank % sharers :: sharers]), session.config.train.seed)
    done = prompts.count - len(pending)
    with world.together() as poll, progress("generating", prompts.count, done) as bar, ExitStack() as stack:
        answered: Iterator[Dialogue]
        if isinstance(model, RemoteModel):
            answered = stack.enter_context(closing(model.finish(mine if world.rank < sharers else [], poll)))
        else:
            answered = world.watchdog.over(model.finish(mine))
        try:
            for count, dialogue in enumerate(answered, 1):
                if world.rank < sharers:
                    journal.append(dialogue.row())
                if count % at_once == 0:
                    bar.advance(at_once * sharers)
                    poll()
        except Unanswered as error:
            if not optional:
                raise
            logger.warning("The skipped prompts stay skipped, as %s", error)


def _known_of_model(session: Session) -> dict[str, Any]:
    """For a server's answers, weights are read only if they are here already."""
    config, folder = session.config, Path(session.files.name).expanduser()
    known: dict[str, Any] = {REVISION: config.target.revision}
    if config.generate.server:
        known["generate.model"] = config.generate.model or session.files.name
    if not config.generate.server or session.world.by_leader(lambda _: any(folder.glob("model*.safetensors"))):
        known[WEIGHTS] = session.target_fingerprint
    return known


def _model(session: Session, samplings: Samplings, taps: list[int]) -> LocalModel | RemoteModel:
    config, files = session.config.generate, session.files
    values = (f"{key} {getattr(samplings.answers, key):g}" for key in ("temperature", "top_p", *FROM_THE_MODEL))
    logger.info("Answers are sampled with %s.", ", ".join(values))
    skip, harmony = session.config.data.on_bad_record == "skip", files.model_config.model_type == "gpt_oss"
    if config.server:
        return RemoteModel(config.model or files.name, session.chat, samplings, config, skip, harmony)
    if session.config.engine.python:
        ours = replace(config, server=session.engines.url(taps))
        capture = served_capture(session, taps) if taps else None
        return RemoteModel(MODEL_NAME, session.chat, samplings, ours, skip, harmony, capture)
    if session.shards_target:
        logger.warning(
            "A sharded target generates very slowly: every rank answers the same prompts, and each token gathers all "
            "the weights. Set engine.python, or serve the target yourself and set generate.server."
        )
    keep = captured_for(session, taps).add if taps else None
    return LocalModel(session.target(taps), session.chat, samplings, config.batch_size, keep)


def _claim(session: Session, journal: Journal, samplings: Samplings, model: dict[str, Any], poll: Poll) -> Spool:
    """Reads every prompt before any is answered, so that a broken one costs no GPU time."""
    config, chat = session.config, session.chat
    contents = [source_digest(source, config.cache_folder / "digests") for source in config.given_sources()]
    reading = [chat.fingerprint, chat.circumstances, config.data.max_record_chars, config.data.on_bad_record]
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
        return dialogue

    yield from read_conversations(config.given_sources(), config.data, convert, poll)
