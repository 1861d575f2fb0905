"""The target's attention over conversations laid end to end, in memory that is linear in their length.

transformers lets a caller supply both a model's attention and its masks. Our "mask" is a `Visible`, which holds only
lengths. The model hands each layer the one of its kind, so its own code still decides which layers slide.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from megatron_ext.kernels.fused_attention import HEAD_DIMS, attend_forward
from megatron_ext.kernels.spans import Context, Spans

_NAME = "megatron_eagle"
_MOST_ROWS = 512
_packed: ContextVar[tuple[Sequence[int], str]] = ContextVar("packed")


class Visible:
    """What a layer's tokens see: in each run, themselves and those before them, `window` at most in all."""

    def __init__(self, runs: Sequence[int], window: int | None, kernels: str, device: torch.device) -> None:
        self.runs, self.window, self.kernels, self._device = list(runs), window, kernels, device

    @cached_property
    def spans(self) -> Spans:
        return Spans.causal(self.runs, self._device, self.window)


@contextmanager
def packed_attention(config: Any, lengths: Sequence[int], kernels: str) -> Iterator[None]:
    """Within the block, the model of `config` takes its batch's rows, joined, for conversations of these lengths."""
    own, token = config._attn_implementation, _packed.set((lengths, kernels))
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = own
        _packed.reset(token)


def scores_per_block(device_type: str) -> int:
    """The most attention scores that the torch path holds at once."""
    return 1 << (21 if device_type == "cpu" else 28)


def _visible(config: Any, device: torch.device, local_size: int | None = None, **options: Any) -> Visible:
    if options.get("use_vmap"):
        raise NotImplementedError("the model adds a pattern of its own to its attention mask")
    lengths, kernels = _packed.get()
    if local_size and local_size == getattr(config, "attention_chunk_size", None):  # Chunks see only themselves.
        chunks = [min(local_size, length - start) for length in lengths for start in range(0, length, local_size)]
        return Visible(chunks, None, kernels, device)
    return Visible(lengths, local_size, kernels, device)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Visible, **options: Any
) -> tuple[Tensor, None]:
    """[batch, heads, length, head_dim] -> [batch, length, heads, head_dim], as transformers has them."""
    batch, visible = len(query), attention_mask
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    scale, soft_cap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
    scale = query.shape[2] ** -0.5 if scale is None else scale
    if visible.kernels == "triton" and query.shape[2] in HEAD_DIMS and key.shape == value.shape:
        output, log_sum_exp = attend_forward(query, Context(key, value), visible.spans, scale, soft_cap)
        if sinks is not None:  # A sink is one more score in the softmax, with no value.
            output *= torch.sigmoid(log_sum_exp - sinks)[..., None]
    else:
        runs = zip(*(part.split(visible.runs) for part in (query, key, value)), strict=True)
        parts = [_attend_in_torch(q, k, v, visible.window, scale, soft_cap, sinks) for q, k, v in runs]
        output = parts[0] if len(parts) == 1 else torch.cat(parts)
    return output.unflatten(0, (batch, -1)), None


def _attend_in_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """One run: [tokens, heads, head_dim] -> the same."""
    (length, heads, _), device = query.shape, query.device
    window = min(window or length, length)
    needs_scores = bool(soft_cap) or sinks is not None or key.shape != value.shape
    # Key-value heads stand as the batch and their groups as its heads, so that no key is copied.
    query = query.unflatten(1, (key.shape[1], -1)).movedim(0, 2)
    key, value = key.transpose(0, 1)[:, None], value.transpose(0, 1)[:, None]
    if not needs_scores:
        key, value = key.expand_as(query), value.expand_as(query)
    if window == length and not needs_scores:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        return output.movedim(2, 0).flatten(1, 2)
    output = query.new_empty(length, *query.shape[:2], value.shape[3])
    step = min(max(scores_per_block(device.type) // (heads * (window + _MOST_ROWS)), 1), _MOST_ROWS)
    for first in range(0, length, step):
        start, stop = max(first - window + 1, 0), min(first + step, length)
        back = torch.arange(first, stop, device=device)[:, None] - torch.arange(start, stop, device=device)
        block = query[:, :, first:stop], key[:, :, start:stop], value[:, :, start:stop], (back >= 0) & (back < window)
        if needs_scores:
            output[first:stop] = _through_scores(*block, scale, soft_cap, sinks).movedim(2, 0)
        else:
            output[first:stop] = F.scaled_dot_product_attention(*block, scale=scale).movedim(2, 0)
    return output.flatten(1, 2)


def _through_scores(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    """What SDPA can't do. `query` is [kv_heads, group, rows, head_dim], and `key` and `value` have a group of one."""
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
