"""Reads a run's sources as one stream of records, with each batch request joined to its result."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from megatron_ext.data.config import Source
from megatron_ext.data.reading.batches import Batches
from megatron_ext.data.reading.call_log import answers_of, is_logged_call
from megatron_ext.data.reading.loggers import split_export
from megatron_ext.data.reading.records import Record, read_records
from megatron_ext.errors import UserError, require


def read_sources(
    sources: Sequence[Source],
    max_chars: int,
    poll: Callable[[], None] = lambda: None,
    read: Callable[[Source, int], Iterator[Record]] = read_records,
) -> Iterator[tuple[int, Record]]:
    """Yields each record with its source's index. Batch calls come last, in the order of their requests.

    `poll` is called regularly, even while no record can be yielded yet.
    """
    with closing(Batches(sources)) as batches:
        try:
            for index, source in enumerate(sources):
                for count, record in enumerate(read(source, max_chars), 1):
                    if count % 1024 == 0:
                        poll()
                    if is_logged_call(record):
                        yield from ((index, answer) for answer in answers_of(record))
                    elif not batches.set_aside(index, record):
                        yield from ((index, part) for part in split_export(record))
            yield from batches.joined()
        except sqlite3.OperationalError as error:
            raise UserError(
                f"Batch requests and results can't be joined: {error}. Set TMPDIR to a folder with room for them."
            ) from error


def require_most_usable(skipped: int, total: int, first: Sequence[str]) -> None:
    require(
        2 * skipped <= total,
        f"data.on_bad_record=skip would skip {skipped:,} of {total:,} records, beginning with {''.join(first)}. "
        "Fix them, or remove them from the data.",
    )
