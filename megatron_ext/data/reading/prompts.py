"""Reads the conversations that evaluation and generation use as prompts."""

import logging
from collections.abc import Callable, Iterator, Sequence

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading import omissions
from megatron_ext.data.reading.messages import Conversation, NotACall
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.data.reading.shapes import parse
from megatron_ext.data.reading.skipped import Skipped
from megatron_ext.data.reading.sources import read_sources, require_most_usable

logger = logging.getLogger(__name__)


def read_conversations[T](
    sources: Sequence[Source],
    config: DataConfig,
    convert: Callable[[Conversation], T],
    poll: Callable[[], None] = lambda: None,
) -> Iterator[T]:
    """Yields `convert(conversation)` for each record, and logs what was skipped or ignored.

    `convert` may raise `BadRecord`, which is then handled as `data.on_bad_record` says.
    """
    return (converted for _, converted in read_located(sources, config, convert, poll))


def read_located[T](
    sources: Sequence[Source], config: DataConfig, convert: Callable[[Conversation], T], poll: Callable[[], None]
) -> Iterator[tuple[str, T]]:
    """Works as `read_conversations` does, and also yields each record's file and line."""
    total, skipped = 0, Skipped(config.on_bad_record)
    left_out: dict[str, int] = {}
    rules = config.image_rules
    for _, record in read_sources(sources, config.max_record_chars, poll):
        total += 1
        notes: set[str] = set()
        try:
            yield record.where, convert(parse(record, notes, rules))
        except NotACall:
            total -= 1
            notes.add(f"what is {NotACall.REASON}")
        except BadRecord as error:
            skipped.add(record, error)
            logger.warning("Skipped %s: %s (%d so far).", record.where, error, skipped.count)
        omissions.tally(left_out, notes)
    for line in omissions.describe(left_out, sources):
        logger.warning("%s", line)
    require_most_usable(skipped.count, total, [skipped.first])
