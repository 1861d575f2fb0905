"""Plans the chains of a batch on the host, so that a GPU never waits for an index.

A chain is one unroll of the draft. Its anchor is the token at which it starts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ext.features.batch import Batch, Movable
from megatron_ext.kernels.spans import Segment, plan_segments


@dataclass(frozen=True)
class Chunk(Movable):
    """Chains that go through all depths, forward and backward, together."""

    anchors: Tensor
    """[chains]: the index in the batch at which each chain starts."""
    labelled: Tensor
    """The index of every token that these chains read or take a label from, without repeats."""
    offsets: Tensor
    """[chains]: at depth k, a chain is at `labelled[offset + k]`."""
    loss_weights: Tensor
    """[depth, chains]: each row's share of the step's loss, or 0 if it isn't counted."""
    segments: list[Segment]


@dataclass(frozen=True, kw_only=True)
class ChainBatch(Batch):
    """A batch with its chains planned."""

    chunks: list[Chunk]


def counted(mask: np.ndarray, depth: int) -> np.ndarray:
    """Maps a mask of [tokens] to [depth, tokens]. Anchor t counts in the loss at depth k if `mask[t + k + 1]`."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(mask[1:], (0, depth)), len(mask))


def plan_chunks(
    anchors: Sequence[np.ndarray],
    loss_weights: Sequence[np.ndarray],
    lengths: Sequence[int],
    rows: int,
    window: int | None,
) -> list[Chunk]:
    """Splits the batch's chains into chunks.

    Each conversation has its `anchors`, counted from its start, and their `loss_weights`, [depth, anchors].
    A chunk has about `rows` rows over all depths, which bounds the memory that chains hold.
    """
    if not sum(map(len, anchors)):
        return []
    starts = np.repeat(np.cumsum([0, *lengths[:-1]]), [len(own) for own in anchors])
    places, all_loss_weights = starts + np.concatenate(anchors), np.concatenate(loss_weights, axis=1)
    starts = np.maximum(starts, places - window + 1) if window else starts
    depth, chunks = len(all_loss_weights), []
    for part in np.array_split(np.arange(len(places)), math.ceil(len(places) / max(rows // depth, 1))):
        labelled = np.unique(places[part, None] + np.arange(1, depth + 1))
        chunks.append(
            Chunk(
                anchors=torch.from_numpy(places[part]),
                labelled=torch.from_numpy(labelled.clip(max=sum(lengths) - 1)),  # What lies past the end isn't counted.
                offsets=torch.from_numpy(np.searchsorted(labelled, places[part] + 1)),
                loss_weights=torch.from_numpy(np.ascontiguousarray(all_loss_weights[:, part], np.float32)),
                segments=plan_segments(starts[part], places[part]),
            )
        )
    return chunks
