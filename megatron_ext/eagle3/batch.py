"""Lays conversations end to end and plans their chains, all on the host, so that a GPU never waits for an index."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.templating import Example

_SEGMENT_ROWS = 256


class Movable:
    """A dataclass of tensors, and of others like it."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [apply(item) for item in value]
            return (
                change(value)
                if isinstance(value, Tensor)
                else value.map(change)
                if isinstance(value, Movable)
                else value
            )

        this: Any = self
        return replace(this, **{field.name: apply(getattr(self, field.name)) for field in fields(this)})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


@dataclass(frozen=True)
class Segment:
    """Consecutive chains of one conversation, and the span of depth-0 keys that they can see."""

    rows: int
    start: int
    stop: int


@dataclass(frozen=True)
class Chunk(Movable):
    """Chains that go through all depths, forward and backward, together."""

    anchors: Tensor
    """[chains]: where each begins in the batch."""
    labelled: Tensor
    """Every token that these chains read or are labelled at, once."""
    offsets: Tensor
    """[chains]: at depth k, a chain is at `window[offset + k]`."""
    weights: Tensor
    """[depth, chains]: each row's weight in the step's loss, or 0 if it isn't counted."""
    segments: list[Segment]


@dataclass(frozen=True)
class Features(Movable):
    """What the target makes of each token."""

    taps: Tensor
    final: Tensor
    top: Tensor
    """Its most likely next token, at supervised positions."""


@dataclass(frozen=True)
class Batch(Movable):
    tokens: Tensor
    positions: Tensor
    supervised: Tensor
    """Indices of the assistant's tokens."""
    lengths: list[int]
    chunks: list[Chunk]
    features: Features | None = None


def lay_out(examples: Sequence[Example]) -> Batch:
    """With no examples, one token that teaches nothing: a rank without work must still join the collectives."""
    examples = examples or [Example(np.zeros(1, np.int32), np.zeros(1, bool))]
    lengths = [len(example.tokens) for example in examples]
    return Batch(
        tokens=torch.from_numpy(np.concatenate([example.tokens for example in examples]).astype(np.int64)),
        positions=torch.cat([torch.arange(length) for length in lengths]),
        supervised=torch.from_numpy(np.flatnonzero(np.concatenate([example.mask for example in examples]))),
        lengths=lengths,
        chunks=[],
    )


def counted(mask: np.ndarray, depth: int) -> np.ndarray:
    """[tokens] -> [depth, tokens]: whether anchor t counts at depth k, which is `mask[t + k + 1]`."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(mask[1:], (0, depth)), len(mask))


def plan_chunks(
    anchors: Sequence[np.ndarray], weights: Sequence[np.ndarray], lengths: Sequence[int], rows: int
) -> list[Chunk]:
    """Each conversation has its `anchors`, counted from its start, and their `weights`, [depth, anchors].

    A chunk has about `rows` rows over all depths, so its memory follows neither the length nor the depth.
    """
    if not sum(map(len, anchors)):
        return []
    starts = np.repeat(np.cumsum([0, *lengths[:-1]]), [len(own) for own in anchors])
    places, all_weights = starts + np.concatenate(anchors), np.concatenate(weights, axis=1)
    depth, chunks = len(all_weights), []
    for part in np.array_split(np.arange(len(places)), math.ceil(len(places) / max(rows // depth, 1))):
        labelled = np.unique(places[part, None] + np.arange(1, depth + 1))
        chunks.append(
            Chunk(
                anchors=torch.from_numpy(places[part]),
                labelled=torch.from_numpy(labelled.clip(max=sum(lengths) - 1)),  # What lies past the end isn't counted.
                offsets=torch.from_numpy(np.searchsorted(labelled, places[part] + 1)),
                weights=torch.from_numpy(np.ascontiguousarray(all_weights[:, part], np.float32)),
                segments=_segments(places[part], starts[part]),
            )
        )
    return chunks


def _segments(places: np.ndarray, starts: np.ndarray) -> list[Segment]:
    conversations = np.split(np.arange(len(places)), np.flatnonzero(np.diff(starts)) + 1)
    runs = [run for rows in conversations for run in np.array_split(rows, math.ceil(len(rows) / _SEGMENT_ROWS))]
    return [Segment(len(run), int(starts[run[0]]), int(places[run[-1]]) + 1) for run in runs]
