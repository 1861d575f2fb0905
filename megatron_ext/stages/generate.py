"""Has the target write conversations to train on."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from megatron_ext.data.messages import Conversation
from megatron_ext.data.prompts import read_located
from megatron_ext.data.records import source_digest
from megatron_ext.errors import require
from megatron_ext.files import digest
from megatron_ext.generation.client import Unanswered
from megatron_ext.generation.dialogue import SELF_WRITTEN, Dialogue
from megatron_ext.generation.journal import A_SERVER, PROMPTS, REVISION, WEIGHTS, WRITER, Journal
from megatron_ext.generation.limits import Limits, Window
from megatron_ext.generation.local import LocalModel
from megatron_ext.generation.sampling import FROM_THE_MODEL, Samplings, samplings_for
from megatron_ext.generation.server import RemoteModel
from megatron_ext.generation.spool import Spool
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import Poll
from megatron_ext.serving.process import MODEL_NAME
from megatron_ext.stages.capture import captured_for, served_capture, taps_to_capture
from megatron_ext.stages.computation import computation
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)

_MOST_NAMED = 10


class Model(Protocol):
    """A `LocalModel` or a `RemoteModel`."""

    def finish(self, batches: Iterable[list[Dialogue]], poll: Callable[[], None]) -> Generator[Dialogue]: ...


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
    limits = Limits(session.files.context_length, config.data.max_length)
    lengths = world.by_leader(lambda poll: _lengths(session, prompts, poll))
    fits = lengths < limits.prompt
    total = int(fits.sum())
    published = world.by_leader(lambda _: journal.output.exists())
    skips = (config.generate.server or config.engine.python) and config.data.on_bad_record == "skip"
    if published and not world.by_leader(lambda _: journal.may_add(model, limits.prompt, total if skips else 0)):
        logger.info("Using the conversations already generated in %s.", journal.output)
        return journal.output
    world.by_leader(lambda _: _name_too_long(prompts, lengths, limits))
    files = world.by_leader(lambda _: journal.files())
    with world.together(in_step=False) as poll:
        seen = journal.finished(files[world.rank :: world.size], prompts.count, limits.prompt, poll)
    pending = np.flatnonzero(fits & (world.total(seen) == 0))
    if len(pending):
        if published:
            logger.info("Asking again for the prompts that %s lacks.", journal.output)
        taps = taps_to_capture(session, samplings.answers, cached_next)
        answering = _model(session, samplings, limits, taps, len(pending))
        batches = my_batches(session, pending, lengths)
        dialogues = (list(prompts.dialogues(batch.tolist(), config.train.seed)) for batch in batches)
        _answer(session, answering, dialogues, journal, (total - len(pending), total), optional=published)
    written = world.by_leader(lambda poll: journal.publish(total, limits.prompt, poll))
    logger.info(
        "Wrote %d conversations of %d to %s. %d answers are cut off.",
        *(len(written), prompts.count, journal.output, sum(row.cut_off for row in written)),
    )
    if ended := sum(row.unasked < math.inf for row in written):
        logger.warning("%d conversations end early, before a turn whose prompt fills %s.", ended, limits)
    return journal.output


def _lengths(session: Session, prompts: Spool, poll: Poll) -> np.ndarray:
    def measure(dialogue: Dialogue) -> int:
        if dialogue.index % 1024 == 0:
            poll()
        return 0 if dialogue.needs_prompt else len(session.chat.request(dialogue.messages, dialogue.given))

    return prompts.lengths(measure)


def _name_too_long(prompts: Spool, lengths: np.ndarray, limits: Limits) -> None:
    """They are left out, as a conversation is in training. It is an error if they are most."""
    too_long = np.flatnonzero(lengths >= limits.prompt)
    named = [
        f"{dialogue.where or f'prompt {dialogue.index + 1}'} ({lengths[dialogue.index]:,} tokens)"
        for dialogue in prompts.dialogues(too_long[:_MOST_NAMED].tolist(), 0)
    ]
    more = ", and more" if len(too_long) > len(named) else ""
    found = f"{len(too_long):,} of {prompts.count:,} prompts leave no room for an answer in {limits}: "
    found += f"{'; '.join(named)}{more}."
    mend = "Shorten them" if limits.prompt == limits.context else "Raise data.max_length, shorten them"
    require(2 * len(too_long) <= prompts.count, f"{found} {mend} or remove them.")
    if named:
        logger.warning("%s They are left out.", found)


def _sharers(session: Session) -> int:
    """The ranks of a sharded target must make the same calls, and one client can keep a user's server busy."""
    return 1 if session.config.generate.server or _in_step(session) else session.world.size


def _in_step(session: Session) -> bool:
    return session.shards_target and not _is_served(session)


def _is_served(session: Session) -> bool:
    return bool(session.config.generate.server or session.config.engine.python)


def my_batches(session: Session, pending: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
    """A rank takes its next batch when it is ready for one. What is in each doesn't depend on the ranks."""
    config, world = session.config.generate, session.world
    if _is_served(session):
        batches: Any = pending[:, None]
    else:  # A batch is padded to its longest prompt. The longest go first, so that a lack of memory shows at once.
        ordered = pending[np.argsort(-lengths[pending], kind="stable")]
        batches = np.split(ordered, range(config.batch_size, len(ordered), config.batch_size))
    if config.server:
        return batches if world.leads else []
    return batches if _in_step(session) else world.deal(batches)


def _answer(
    session: Session,
    model: Model,
    batches: Iterable[list[Dialogue]],
    journal: Journal,
    counts: tuple[int, int],
    optional: bool,
) -> None:
    """Journals the answers. `counts` has those made so far, and the total. If `optional`, the server may be gone."""
    world, sharers, (done, total) = session.world, _sharers(session), counts
    with (
        world.together(_in_step(session)) as poll,
        progress("generating", total, done) as bar,
        closing(model.finish(batches, poll)) as answered,
    ):
        try:
            for dialogue in answered if _is_served(session) else world.watchdog.over(answered):
                if world.rank < sharers:
                    journal.append(dialogue.row())
                bar.advance(sharers)
        except Unanswered as error:
            if not optional:
                raise
            logger.warning("The skipped prompts stay skipped, as %s", error)


def _known_of_model(session: Session) -> dict[str, Any]:
    """For a server's answers, weights are read only if they are here already."""
    config, folder = session.config, Path(session.files.name).expanduser()
    known: dict[str, Any] = {REVISION: config.target.revision, "the stop tokens": sorted(session.stop_ids)}
    if config.generate.server:
        known |= {WRITER: A_SERVER, "generate.model": config.generate.model or session.files.name}
    else:
        known |= {WRITER: "the run itself", **computation(config, session.files, session.world.device.type)}
    if not config.generate.server or session.world.by_leader(lambda _: any(folder.glob("model*.safetensors"))):
        known[WEIGHTS] = session.target_fingerprint
    return known


def _model(session: Session, samplings: Samplings, limits: Limits, taps: list[int], pending: int) -> Model:
    config, files, chat = session.config.generate, session.files, session.chat
    values = (f"{key} {getattr(samplings.answers, key):g}" for key in ("temperature", "top_p", *FROM_THE_MODEL))
    logger.info("Answers are sampled with %s.", ", ".join(values))
    skip, harmony = session.config.data.on_bad_record == "skip", files.model_config.model_type == "gpt_oss"
    if config.server:
        window = Window.for_server(config)
        return RemoteModel(config.model or files.name, chat, samplings, limits, config, window, skip, harmony)
    if session.config.engine.python:
        ours = replace(config, server=session.engines.url(taps), api_key_env=None)
        share = math.ceil(pending / session.world.size)  # Or the first rank to ask might take all of a few prompts.
        window = Window.for_server(config, min(session.engines.capacity, share))
        capture = served_capture(session, taps) if taps else None
        return RemoteModel(MODEL_NAME, chat, samplings, limits, ours, window, skip, harmony, capture)
    if session.shards_target:
        logger.warning(
            "A sharded target generates very slowly: every rank answers the same prompts, and each token gathers all "
            "the weights. Set engine.python, or serve the target yourself and set generate.server."
        )
    keep = captured_for(session, taps).add if taps else None
    return LocalModel(session.target(taps), chat, samplings, limits, keep)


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

    for where, dialogue in read_located(config.given_sources(), config.data, convert, poll):
        dialogue.where = where
        yield dialogue
