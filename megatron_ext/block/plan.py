"""Draws a batch's anchors and plans its blocks, all on the host, so that a GPU never waits for an index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Outline, Seeded
from megatron_ext.features.batch import Batch, Movable, lay_out
from megatron_ext.kernels.spans import Segment, Spans, plan_segments


@dataclass(frozen=True)
class Visibility(Movable):
    """The context keys that each slot sees in the layers that have this `window`."""

    window: int | None
    first: Tensor
    last: Tensor
    segments: list[Segment]

    def spans(self) -> Spans:
        return Spans(self.first, self.last, self.segments, first_falls=self.window is not None)


@dataclass(frozen=True)
class HeadChunk(Movable):
    """Predictions whose logits are in memory together, ordered by the token that they follow."""

    predictions: Tensor
    """Indices into the flattened [anchors, depth]."""
    labelled: Tensor
    """The index of every token that these predictions follow, without repeats."""
    places: Tensor
    """Each prediction's index into `labelled`."""
    firsts: Tensor | None = None
    """The first prediction that follows each token of `labelled`, or None if each token has just one."""


@dataclass(frozen=True, kw_only=True)
class BlockBatch(Batch):
    """A batch with its blocks planned."""

    anchors: Tensor
    weights: Tensor
    """[anchors, depth]: each prediction's weight, at most 1, and 0 if it isn't counted."""
    divisor: float
    """The sum of the weights in the whole step."""
    visibilities: list[Visibility]
    head_rows: int
    """The most predictions in one chunk."""
    chunks: list[HeadChunk]
    """The head's chunks. With `draft.chain_top_k` there are none, since the draft's own misses decide them."""
    blocks: int
    """The number of blocks that count in the loss."""
    labels: int
    """The number of tokens that some counted prediction follows."""
    seen: float
    """The number of context keys that a slot sees, averaged over slots and layers, and summed over the blocks."""


def draw_anchors(conversation: Outline, config: DraftConfig) -> tuple[np.ndarray, np.ndarray]:
    """Samples anchors among the assistant's tokens. Returns them, and how many answer tokens follow each."""
    mask = conversation.mask
    anchors = np.flatnonzero(mask[1:-1] & mask[2:]) + 1
    if (count := anchor_count(len(anchors), config)) < len(anchors):
        anchors = np.sort(np.random.default_rng(conversation.seed).choice(anchors, count, replace=False))
    ends = np.append(np.flatnonzero(mask[:-1] & ~mask[1:]), len(mask) - 1)
    return anchors, ends[np.searchsorted(ends, anchors)] - anchors


def anchor_count(candidates: int, config: DraftConfig) -> int:
    return min(config.block.anchors, math.ceil(config.anchor_fraction * candidates))


def step_divisor(step: Sequence[Outline], config: DraftConfig) -> float:
    totals = np.cumsum(config.depth_decay ** np.arange(config.guesses))
    ahead = np.concatenate([draw_anchors(conversation, config)[1] for conversation in step])
    return float(totals[ahead.clip(max=config.guesses) - 1].sum()) or 1.0


def make_batch(pack: Sequence[Seeded], divisor: float, spec: BlockSpec, config: DraftConfig, rows: int) -> BlockBatch:
    """Lays out a pack of conversations and plans its blocks. The head takes at most `rows` predictions at once."""
    batch, depth = lay_out([example for example, _ in pack]), np.arange(config.guesses)
    drawn = [draw_anchors(conversation.outline, config) for conversation in pack]
    counts = [len(anchors) for anchors, _ in drawn]
    if sum(counts):
        starts = np.repeat(np.cumsum([0, *batch.lengths[:-1]]), counts)
        anchors, ahead = map(np.concatenate, zip(*drawn, strict=True))
        anchors = anchors + starts
    else:  # Every weight must get a gradient, so an empty batch has one block with no loss.
        starts = anchors = ahead = np.zeros(1, np.int64)
    labelled = (anchors[:, None] + depth).clip(max=len(batch.tokens) - 1)  # What lies past the end isn't counted.
    counted, visibilities = depth < ahead[:, None], plan_visibility(spec, starts, anchors, config.guesses)
    keys = {
        visible.window: int((visible.last - visible.first + 1).sum()) / spec.slots_for(config.guesses)
        for visible in visibilities
    }
    return BlockBatch(
        **vars(batch),
        anchors=torch.from_numpy(anchors),
        weights=torch.from_numpy(counted * config.depth_decay**depth).float(),
        divisor=divisor,
        visibilities=visibilities,
        head_rows=rows,
        chunks=[] if config.chain_top_k else _plan_chunks(labelled, counted, rows),
        blocks=sum(counts),
        labels=len(np.unique(labelled[counted])),
        seen=float(np.mean([keys[spec.window_of(layer)] for layer in range(spec.layers)])),
    )


def plan_visibility(spec: BlockSpec, starts: np.ndarray, anchors: np.ndarray, depth: int) -> list[Visibility]:
    """Plans the context that each slot sees. A window is measured from each slot, as in vLLM.

    `starts` has the index at which each anchor's conversation begins.
    """
    slots, visibilities = spec.slots_for(depth), []
    places, last = (anchors[:, None] + np.arange(slots)).ravel(), np.maximum(anchors - 1, starts).repeat(slots)
    for window in {spec.window_of(layer) for layer in range(spec.layers)}:
        first = np.maximum(starts.repeat(slots), places - window + 1) if window else starts.repeat(slots)
        ends = (torch.from_numpy(end.astype(np.int32)) for end in (first, last))
        visibilities.append(Visibility(window, next(ends), next(ends), plan_segments(first, last)))
    return visibilities


def _plan_chunks(labelled: np.ndarray, counted: np.ndarray, most: int) -> list[HeadChunk]:
    """Splits the predictions, [anchors, depth], into chunks of whole blocks, whose weights depend on one another."""
    (blocks, depth), chunks = labelled.shape, []
    for members in np.array_split(np.arange(blocks), math.ceil(blocks / max(most // depth, 1))):
        part = members[0] * depth + (np.flatnonzero(counted[members]) if counted.any() else np.zeros(1, np.int64))
        part = part[labelled.flat[part].argsort(kind="stable")]
        tokens, firsts, places = np.unique(labelled.flat[part], return_index=True, return_inverse=True)
        chunks.append(HeadChunk(*map(torch.from_numpy, (part, tokens, places, firsts))))
    return chunks
