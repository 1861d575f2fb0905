"""Estimates the lengths of the training rows from a sample, before the whole data is tokenised."""

import heapq
import itertools
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.monitoring.progress import progress

_SAMPLE, _FROM_THE_FIRST = 512, 200_000


class RowSize(NamedTuple):
    """The size of one training row."""

    tokens: int
    answer_tokens: int


@progress("measuring the conversations' lengths")
def length_that_holds(
    share: float,
    sources: Sequence[Source],
    config: DataConfig,
    measure: Callable[[Conversation], list[RowSize]],
    poll: Callable[[], None],
) -> int:
    """Returns the smallest row length that covers `share` of all tokens and of the answer tokens.

    A row is covered if it is no longer than that. The result is 0 if there are no rows.
    """
    rows = []
    for record, stands_for in _sample(sources, config, poll):
        with suppress(BadRecord):  # Tokenising the record later refuses it, or counts it as broken.
            rows += [(*size, stands_for) for size in measure(parse(record, set(), config.image_rules))]
        poll()
    if not rows:
        return 0
    tokens, answer_tokens, copies = np.array(rows).T
    lengths = (
        np.quantile(tokens, share, weights=copies * kind, method="inverted_cdf") for kind in (tokens, answer_tokens)
    )
    return int(max(lengths))


def _sample(sources: Sequence[Source], config: DataConfig, poll: Callable[[], None]) -> list[tuple[Record, float]]:
    """Draws records, each with the number of records that it stands for. The sample is the same each time.

    A record's chance grows with its size, so that a few long ones are not missed. This is priority sampling, by
    Duffield, Lund and Thorup.
    """
    generator = random.Random(0)
    records = itertools.islice(read_sources(sources, config.max_record_chars, poll), _FROM_THE_FIRST)
    sized = ((len(repr(record.value)), record) for _, record in records)
    ranked = ((size / (1 - generator.random()), size, record) for size, record in sized)
    drawn = heapq.nlargest(_SAMPLE + 1, ranked, key=lambda entry: entry[0])
    threshold = drawn.pop()[0] if len(drawn) > _SAMPLE else 0
    return [(record, max(1, threshold / size)) for _, size, record in drawn]
