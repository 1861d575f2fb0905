"""Has the target write conversations to train on."""

import itertools
import logging
import math
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from megatron_ext.backends.base import Generation
from megatron_ext.generation.client import Unanswered
from megatron_ext.generation.dialogue import Dialogue
from megatron_ext.generation.journal import REVISION, Journal
from megatron_ext.generation.limits import Limits
from megatron_ext.generation.sampling import FROM_THE_MODEL, samplings_for
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.features import captured_for, taps_to_capture
from megatron_ext.run.prompts import claim_prompts, name_too_long, prompt_lengths
from megatron_ext.run.session import Session

logger = logging.getLogger(__name__)


def generate_conversations(session: Session, cached_next: bool = False, deadline: float = math.inf) -> Path:
    """Returns the file of conversations. It does only the work that earlier calls with the same settings left undone.

    `cached_next` says that the caller will cache their features, which are then captured. No prompt is started after
    the `deadline`, which is by `time.monotonic()`.
    """
    config, world, writer = session.config, session.world, session.backend.writer
    journal = Journal(config.generated_file, config.digests_folder)
    session.lock(journal.folder / "lock")
    samplings = samplings_for(config.generate, session.files.folder, session.stop_ids, session.chat)
    model = {REVISION: config.target.revision, "the stop tokens": sorted(session.stop_ids), **writer.description()}
    prompts = world.by_leader(lambda poll: claim_prompts(session, journal, samplings, model, poll))
    limits = Limits(session.files.context_length, config.data.max_length)
    lengths = world.by_leader(lambda poll: prompt_lengths(session, prompts, poll))
    fits = lengths < limits.prompt
    total = int(fits.sum())

    published = world.by_leader(lambda _: journal.output.exists())
    skips = writer.may_refuse and config.data.on_bad_record == "skip"
    if published and not world.by_leader(lambda _: journal.may_add(model, limits.prompt, total if skips else 0)):
        logger.info("Using the conversations already generated in %s.", journal.output)
        return journal.output
    world.by_leader(lambda _: name_too_long(prompts, lengths, limits))
    files = world.by_leader(lambda _: journal.files())
    with world.together(in_step=False) as poll:
        finished = journal.finished(files[world.rank :: world.size], prompts.count, limits.prompt, poll)
    pending = np.flatnonzero(fits & (world.total(finished) == 0))

    if len(pending):
        if published:
            logger.info("Asking again for the prompts that %s lacks.", journal.output)
        taps = taps_to_capture(session, samplings.answers, cached_next)
        captured = captured_for(session, taps) if taps else None
        generation = Generation(samplings, limits, len(pending), taps, captured, prompts.has_images)
        batches = writer.my_batches(pending, lengths) if deadline == math.inf else _until(session, deadline, pending)
        dialogues = (list(prompts.dialogues(batch.tolist(), config.train.seed)) for batch in batches)
        _answer(session, generation, dialogues, journal, total, optional=published)
    if writer is not session.backend.reader:
        writer.release()

    is_cut_short = any(world.gather(time.monotonic() > deadline))
    written = world.by_leader(lambda poll: journal.publish(total, limits.prompt, poll, is_cut_short))
    count, cut_off = len(written), sum(row.cut_off for row in written)
    logger.info(
        "Wrote %d conversations of %d to %s. %d answers are cut off.", count, prompts.count, journal.output, cut_off
    )
    if is_cut_short and count < total:
        logger.warning("The others were not answered, since generation had used its part of train.minutes.")
    if ended := sum(row.unasked < math.inf for row in written):
        logger.warning("%d conversations end early, before a turn whose prompt fills %s.", ended, limits)
    return journal.output


def _until(session: Session, deadline: float, pending: np.ndarray) -> Iterable[np.ndarray]:
    """Yields batches until the deadline.

    The order is random, so that the prompts that get answered are a fair sample.
    """
    world, writer = session.world, session.backend.writer
    shuffled = np.random.default_rng(session.config.train.seed).permutation(pending)
    batches = writer.my_batches(shuffled, np.zeros(pending.max() + 1))

    def is_in_time(numbered: tuple[int, np.ndarray]) -> bool:
        in_time = numbered[0] == 0 or time.monotonic() < deadline
        return world.broadcast(in_time) if writer.is_sharded else in_time

    return (batch for _, batch in itertools.takewhile(is_in_time, enumerate(batches)))


def _answer(
    session: Session,
    generation: Generation,
    batches: Iterable[list[Dialogue]],
    journal: Journal,
    total: int,
    optional: bool,
) -> None:
    """Writes the answers to the journal. If they are `optional`, a server that doesn't answer is no error."""
    world, writer, sampling = session.world, session.backend.writer, generation.samplings.answers
    values = (f"{key} {getattr(sampling, key):g}" for key in ("temperature", "top_p", *FROM_THE_MODEL))
    logger.info("Answers are sampled with %s.", ", ".join(values))
    answerer = writer.answerer(generation)
    with (
        world.together(writer.is_sharded) as poll,
        progress("generating", total, total - generation.pending) as bar,
        closing(answerer.finish(batches, poll)) as answered,
    ):
        try:
            for dialogue in world.watchdog.over(answered) if writer.loads_layers else answered:
                if world.rank < writer.ranks_at_work:
                    journal.append(dialogue.row())
                bar.advance(writer.ranks_at_work)
        except Unanswered as error:
            if not optional:
                raise
            logger.warning("The skipped prompts stay skipped, as %s", error)
