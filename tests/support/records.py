"""Reads sources as the stages do, with no tokenizer."""

from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.messages import NotACall
from megatron_ext.data.reading.omissions import describe, tally
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.data.reading.shapes import parse, refusal
from megatron_ext.data.reading.sources import read_sources


def read_noting(train, **settings):
    """The conversations, and what is said to be left out."""
    config = DataConfig(train=list(map(str, train)) if isinstance(train, list) else str(train), **settings)
    sources, found, counts = config.train_sources(), [], {}
    for _, record in read_sources(sources, config.max_record_chars):
        notes = set()
        try:
            found.append(parse(record, notes))
        except NotACall:
            continue
        except BadRecord as error:
            if config.on_bad_record == "stop":
                raise refusal(record, error) from error
        tally(counts, notes)
    return found, "\n".join(describe(counts, sources))


def read(train, **settings):
    return read_noting(train, **settings)[0]


def texts(conversations):
    return [[message["content"] for message in conversation.messages] for conversation in conversations]


def damaged(value, draw):
    """A copy with one value, at any depth, replaced by something of another kind."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice([None, True, 7, "", "x", "[]", "{", [], {}, [None], [[]], [{}], {"type": []}, ["x", 1]])
    copy = value.copy()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = damaged(copy[key], draw)
    return copy
