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
class Sight(Movable):
    """The context that each slot sees in the layers with one `window`."""

    window: int | None
    first: Tensor
    last: Tensor
    segments: list[Segment]

    def spans(self) -> Spans:
        return Spans(self.first, self.last, self.segments, first_falls=self.window is not None)


@dataclass(frozen=True)
class HeadChunk(Movable):
    """Guesses whose logits exist at the same time, in the order of the tokens that they follow."""

    guesses: Tensor
    """Indices into the flattened [anchors, depth]."""
    labelled: Tensor
    """Once each, every token that these guesses follow."""
    places: Tensor
    """Each guess's index into `labelled`."""
    firsts: Tensor | None = None
    """For each of `labelled`, the first guess that follows it. None if each has just one."""


@dataclass(frozen=True, kw_only=True)
class BlockBatch(Batch):
    """A batch with its blocks planned."""

    anchors: Tensor
    weights: Tensor
    """[anchors, depth]: each prediction's weight, at most 1, and 0 if it isn't counted."""
    divisor: float
    """The sum of the weights in the whole step."""
    sights: list[Sight]
    head_rows: int
    """The most guesses in a chunk."""
    chunks: list[HeadChunk]
    """Empty with `draft.chain_top_k`, under which the draft's own misses decide them."""
    blocks: int
    """Those that teach something."""
    labels: int
    """The tokens after which some counted prediction is made."""
    seen: float
    """The context's keys that a slot sees, as a mean over slots and layers, summed over the blocks."""


def draw_anchors(conversation: Outline, config: DraftConfig) -> tuple[np.ndarray, np.ndarray]:
    """Some of the assistant's tokens that have another after them, and for how many tokens their answers go on."""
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
    """The head takes at most `rows` guesses at a time."""
    batch, depth = lay_out([example for example, _ in pack]), np.arange(config.guesses)
    drawn = [draw_anchors(conversation.outline, config) for conversation in pack]
    counts = [len(anchors) for anchors, _ in drawn]
    if sum(counts):
        starts = np.repeat(np.cumsum([0, *batch.lengths[:-1]]), counts)
        anchors, ahead = map(np.concatenate, zip(*drawn, strict=True))
        anchors = anchors + starts
    else:  # One block that teaches nothing, since every weight must get a gradient.
        starts = anchors = ahead = np.zeros(1, np.int64)
    labelled = (anchors[:, None] + depth).clip(max=len(batch.tokens) - 1)  # What lies past the end isn't counted.
    counted, sights = depth < ahead[:, None], plan_sights(spec, starts, anchors, config.guesses)
    keys = {
        sight.window: int((sight.last - sight.first + 1).sum()) / spec.slots_for(config.guesses) for sight in sights
    }
    return BlockBatch(
        **vars(batch),
        anchors=torch.from_numpy(anchors),
        weights=torch.from_numpy(counted * config.depth_decay**depth).float(),
        divisor=divisor,
        sights=sights,
        head_rows=rows,
        chunks=[] if config.chain_top_k else _plan_chunks(labelled.ravel(), counted.ravel(), rows),
        blocks=sum(counts),
        labels=len(np.unique(labelled[counted])),
        seen=float(np.mean([keys[spec.window_of(layer)] for layer in range(spec.layers)])),
    )


def plan_sights(spec: BlockSpec, starts: np.ndarray, anchors: np.ndarray, depth: int) -> list[Sight]:
    """`starts` says where each anchor's conversation begins. A window is measured from each slot, as vLLM does."""
    slots, sights = spec.slots_for(depth), []
    places, last = (anchors[:, None] + np.arange(slots)).ravel(), np.maximum(anchors - 1, starts).repeat(slots)
    for window in {spec.window_of(layer) for layer in range(spec.layers)}:
        first = np.maximum(starts.repeat(slots), places - window + 1) if window else starts.repeat(slots)
        ends = (torch.from_numpy(end.astype(np.int32)) for end in (first, last))
        sights.append(Sight(window, next(ends), next(ends), plan_segments(first, last)))
    return sights


def _plan_chunks(labelled: np.ndarray, counted: np.ndarray, most: int) -> list[HeadChunk]:
    guesses = np.flatnonzero(counted) if counted.any() else np.zeros(1, np.int64)
    guesses, chunks = guesses[labelled[guesses].argsort(kind="stable")], []
    for part in np.array_split(guesses, math.ceil(len(guesses) / most)):
        tokens, firsts, places = np.unique(labelled[part], return_index=True, return_inverse=True)
        chunks.append(HeadChunk(*map(torch.from_numpy, (part, tokens, places, firsts))))
    return chunks
