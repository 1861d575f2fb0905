"""The target's attention over packed conversations, in memory that is linear in their length.

transformers lets a caller supply both a model's attention and its masks. Our "mask" is a `Visible`, which holds only
lengths. The model gives each layer the mask of its kind, so its own code still decides which layers have a window.

A run is a span of tokens that attend causally to each other. With a `Past`, a run continues a conversation, and also
sees the keys of that conversation's prefix.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from megatron_ext.kernels.fused_attention import HEAD_DIMS, attend_forward
from megatron_ext.kernels.spans import Context, Spans

_NAME = "megatron_eagle"
_MOST_ROWS = 512
_MOST_KEYS = 1 << 16
"""The most keys in one kernel launch. Each run gets a copy of its prefix's keys, so that it sees one contiguous span.
"""


class Stretch(NamedTuple):
    """A range of consecutive tokens. It indexes the kept tokens if `is_kept`, and otherwise this call's tokens."""

    is_kept: bool
    start: int
    stop: int


def views(stretches: Sequence[Stretch], kept: Tensor, new: Tensor) -> list[Tensor]:
    return [(kept if is_kept else new)[start:stop] for is_kept, start, stop in stretches]


@dataclass
class Past:
    """The prefix of each run in one call."""

    before: Sequence[Sequence[Stretch]]
    kept: Sequence[Context]
    """The kept keys and values of each layer, in the order in which the layers attend."""
    keeping: list[Context] | None = None
    """A list that collects this call's keys and values, if they are to be kept."""
    layer: int = 0

    def next_layer(self, new: Context) -> Context:
        """Returns the next layer's kept keys and values. If there are none, no stretch refers to the result."""
        if self.keeping is not None:  # A view would hold on to the queries of a fused projection too.
            self.keeping.append(Context(new.keys.clone(), new.values.clone()))
        self.layer += 1
        return self.kept[self.layer - 1] if self.kept else new


class _Group(NamedTuple):
    """Runs that attend together."""

    queries: slice
    keys: list[Stretch]
    spans: Spans | None
    """The spans for the fused kernel, or None on the torch path."""


_packed: ContextVar[tuple[Sequence[int], str]] = ContextVar("packed")
_past: ContextVar[Past | None] = ContextVar("past", default=None)


class Visible:
    """The keys that a layer's tokens see: their own and the earlier ones in their run, at most `window` in all."""

    def __init__(self, runs: Sequence[int], window: int | None, kernels: str, device: torch.device) -> None:
        self.runs, self.window, self.kernels, self._device = list(runs), window, kernels, device
        self._groups: dict[bool, list[_Group]] = {}

    @cached_property
    def spans(self) -> Spans:
        return Spans.causal(self.runs, self._device, self.window)

    def groups(self, past: Past, fused: bool) -> list[_Group]:
        """Groups the runs into kernel launches. On the torch path, each run is its own group."""
        if fused not in self._groups:
            ends = list(accumulate(self.runs, initial=0))
            own = [Stretch(False, start, stop) for start, stop in pairwise(ends)]
            seen = [[*before, run] for before, run in zip(past.before, own, strict=True)]
            keys = np.array([sum(stop - start for _, start, stop in stretches) for stretches in seen])
            launches = keys.cumsum() // _MOST_KEYS if fused else np.arange(len(keys))
            self._groups[fused] = [
                _Group(
                    slice(ends[first], ends[end]),
                    [stretch for stretches in seen[first:end] for stretch in stretches],
                    self._spans_after(keys[first:end], self.runs[first:end]) if fused else None,
                )
                for first, end in pairwise([0, *(np.flatnonzero(np.diff(launches)) + 1).tolist(), len(keys)])
            ]
        return self._groups[fused]

    def _spans_after(self, keys: np.ndarray, runs: Sequence[int]) -> Spans:
        """Returns the spans of runs whose keys are packed end to end. Run i is the last tokens of its `keys[i]`."""
        ends = keys.cumsum()
        first = np.repeat(ends - keys, runs)
        last = np.concatenate([np.arange(end - length, end) for end, length in zip(ends, runs, strict=True)])
        return Spans.of(np.maximum(first, last - self.window + 1) if self.window else first, last, self._device)


@contextmanager
def packed_attention(config: Any, lengths: Sequence[int], kernels: str) -> Iterator[None]:
    """Makes the model of `config` read its joined rows as conversations of these lengths, within the block."""
    token = _packed.set((lengths, kernels))
    try:
        with attention_named(config, _NAME):
            yield
    finally:
        _packed.reset(token)


@contextmanager
def attention_named(config: Any, name: str) -> Iterator[None]:
    """Makes the model of `config` use the attention and masks registered under `name`, within the block."""
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


@contextmanager
def following(past: Past) -> Iterator[None]:
    """Makes one call with `packed_attention` continue from this past, within the block."""
    token = _past.set(past)
    try:
        yield
    finally:
        _past.reset(token)


def scores_per_block(device_type: str) -> int:
    """Returns the most attention scores that the torch path holds at once."""
    return 1 << (21 if device_type == "cpu" else 28)


def is_chunked(config: Any, local_size: int | None, mask_options: dict[str, Any]) -> bool:
    """Returns whether a mask's `local_size` means chunked attention, and not a sliding window."""
    if mask_options.get("use_vmap"):
        raise NotImplementedError("the model adds a pattern of its own to its attention mask")
    return bool(local_size) and local_size == getattr(config, "attention_chunk_size", None)


def scoring_of(query: Tensor, options: dict[str, Any]) -> tuple[float, float | None, Tensor | None]:
    """Returns the scale of the scores, their soft cap and the sinks, from the arguments of an attention call."""
    scale = options.get("scaling")
    return query.shape[-1] ** -0.5 if scale is None else scale, options.get("softcap"), options.get("s_aux")


def has_kernel(key: Tensor, value: Tensor) -> bool:
    return key.shape[-1] in HEAD_DIMS and key.shape == value.shape


def _visible(config: Any, device: torch.device, local_size: int | None = None, **options: Any) -> Visible:
    lengths, kernels = _packed.get()
    if is_chunked(config, local_size, options) and local_size:
        chunks = [min(local_size, length - start) for length in lengths for start in range(0, length, local_size)]
        return Visible(chunks, None, kernels, device)
    return Visible(lengths, local_size, kernels, device)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Visible, **options: Any
) -> tuple[Tensor, None]:
    """Attends in transformers' layout: [batch, heads, length, head_dim] -> [batch, length, heads, head_dim]."""
    batch, visible = len(query), attention_mask
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    scale, soft_cap, sinks = scoring_of(query, options)
    fused = visible.kernels == "triton" and has_kernel(key, value)

    def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans | None = None) -> Tensor:
        if spans is None:
            return _attend_in_torch(query, key, value, visible.window, scale, soft_cap, sinks)
        output, log_sum_exp = attend_forward(query, Context(key, value), spans, scale, soft_cap)
        if sinks is not None:  # A sink is one more score in the softmax, with no value.
            output *= torch.sigmoid(log_sum_exp - sinks)[..., None]
        return output

    if past := _past.get():
        kept, parts = past.next_layer(Context(key, value)), []
        for group in visible.groups(past, fused):
            keys, values = _joined(views(group.keys, kept.keys, key)), _joined(views(group.keys, kept.values, value))
            parts.append(attend(query[group.queries], keys, values, group.spans))
    elif fused:
        parts = [attend(query, key, value, visible.spans)]
    else:
        parts = list(map(attend, query.split(visible.runs), key.split(visible.runs), value.split(visible.runs)))
    return _joined(parts).unflatten(0, (batch, -1)), None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend_in_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends within one run of [tokens, heads, head_dim]. If there are more keys than queries, the run is the last."""
    length, (rows, heads, _), device = len(key), query.shape, query.device
    before = length - rows
    window = min(window or length, length)
    needs_scores = bool(soft_cap) or sinks is not None or key.shape != value.shape
    # Key-value heads act as the batch, and their groups as the heads, so that no key is copied.
    query = query.unflatten(1, (key.shape[1], -1)).movedim(0, 2)
    key, value = key.transpose(0, 1)[:, None], value.transpose(0, 1)[:, None]
    if not needs_scores:
        key, value = (part.expand(-1, query.shape[1], -1, -1) for part in (key, value))
    if window == rows == length and not needs_scores:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        return output.movedim(2, 0).flatten(1, 2)
    output = query.new_empty(rows, *query.shape[:2], value.shape[3])
    step = min(max(scores_per_block(device.type) // (heads * (window + _MOST_ROWS)), 1), _MOST_ROWS)
    if before and not needs_scores:  # SDPA holds no scores, and every block reads the keys before the run.
        step = _MOST_ROWS
    for first in range(before, length, step):
        start, stop = max(first - window + 1, 0), min(first + step, length)
        back = torch.arange(first, stop, device=device)[:, None] - torch.arange(start, stop, device=device)
        own = slice(first - before, stop - before)
        block = query[:, :, own], key[:, :, start:stop], value[:, :, start:stop], (back >= 0) & (back < window)
        if needs_scores:
            output[own] = _through_scores(*block, scale, soft_cap, sinks).movedim(2, 0)
        else:
            output[own] = F.scaled_dot_product_attention(*block, scale=scale).movedim(2, 0)
    return output.flatten(1, 2)


def _through_scores(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attends through explicit scores, for what SDPA can't do, such as soft caps and sinks.

    `query` is [kv_heads, group, rows, head_dim], and `key` and `value` have a group of one.
    """
    grouping = query.shape[1:3]
    scores = (query.flatten(1, 2) @ key[:, 0].mT).unflatten(1, grouping).float().mul_(scale)
    if soft_cap:
        scores.div_(soft_cap).tanh_().mul_(soft_cap)
    peak = scores.masked_fill_(~seen, -torch.inf).amax(-1, keepdim=True)
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
    if sinks is not None:
        total += (sinks.view(len(query), -1, 1, 1) - peak).exp()
    return (scores.div_(total).to(value.dtype).flatten(1, 2) @ value[:, 0]).unflatten(1, grouping)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _visible)
