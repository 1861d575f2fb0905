"""How long the conversations of some sources are, from a sample that is taken before they are tokenised."""

import itertools
import random
from collections.abc import Callable, Sequence
from contextlib import suppress

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.data.reading.sources import read_sources

_SAMPLE, _FROM_THE_FIRST = 512, 200_000


def sample_lengths(
    sources: Sequence[Source], config: DataConfig, measure: Callable[[Conversation], int], poll: Callable[[], None]
) -> list[int]:
    """The same sample each time."""
    lengths = []
    for record in _sample(sources, config, poll):
        with suppress(BadRecord):  # Reading the data in earnest refuses it, or counts it.
            lengths.append(measure(parse(record, set(), config.image_rules)))
        poll()
    return lengths


def _sample(sources: Sequence[Source], config: DataConfig, poll: Callable[[], None]) -> list[Record]:
    """By Vitter's reservoir."""
    records = itertools.islice(read_sources(sources, config.max_record_chars, poll), _FROM_THE_FIRST)
    drawn, generator = [], random.Random(0)
    for seen, (_, record) in enumerate(records, 1):
        if seen <= _SAMPLE:
            drawn.append(record)
        elif (place := generator.randrange(seen)) < _SAMPLE:
            drawn[place] = record
    return drawn
