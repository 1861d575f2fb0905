"""The paged KV cache, and the attention of a decoding step over it.

The cache keeps what each attention call is given. So it needs no knowledge of a family's own cache format.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megatron_ext.kernels.paged_attention import PAGE, attend_paged
from megatron_ext.target.attention import attention_named, has_kernel, is_chunked, scoring_of, through_scores
from megatron_ext.target.fusion import Fusion, applied

_NAME = "megatron_eagle_paged"
_GATHERED_TOKENS = {"cpu": 1 << 12, "cuda": 1 << 16}
"""The torch path copies this many keys at a time. A CPU is fastest if they stay in its cache."""


class Pages:
    """Every attention layer's keys and values, each [kv_heads, pages x PAGE, head_dim].

    Page 0 belongs to no stream. Padding and idle rows write there.
    """

    def __init__(self, count: int) -> None:
        self.count, self._free = count, list(range(count, 0, -1))
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def bytes_per_token(self) -> int:
        return sum(part[:, 0].nbytes for layer in self.layers for part in layer)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += pages

    def write(self, layer: int, places: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [batch, kv_heads, length, head_dim] at `places` [batch x length]. Returns all of the layer's cache."""
        if layer == len(self.layers):
            size = (self.count + 1) * PAGE
            self.layers.append((_empty_cache(keys, size), _empty_cache(values, size)))
        for cache, new in zip(self.layers[layer], (keys, values), strict=True):
            cache.index_copy_(1, places, new.transpose(0, 1).flatten(1, 2))
        return self.layers[layer]

    @contextmanager
    def recording(self, decoder: nn.Module, places: Tensor) -> Iterator[None]:
        """Stores the keys and values of the one decoder pass within the block, whichever attention it runs."""
        layers, text_modules, get_attention = count(), set(decoder.modules()), ALL_ATTENTION_FUNCTIONS.get_interface

        def get_recording_attention(*arguments: Any) -> Callable[..., Any]:
            def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
                if module in text_modules:
                    self.write(next(layers), places, key, value)
                return get_attention(*arguments)(module, query, key, value, *more, **options)

            return attend

        with applied([Fusion("recording", ALL_ATTENTION_FUNCTIONS, "get_interface", get_recording_attention)]):
            yield


def _empty_cache(like: Tensor, size: int) -> Tensor:
    """Returns an unzeroed cache, since no step reads a place before writing it. A CPU commits only what is used."""
    return like.new_empty(like.shape[1], size, like.shape[3])


def places_of(table: Tensor, indices: Tensor) -> Tensor:
    """Returns where the cache has the tokens `indices` [rows, n] of streams whose pages are `table` [rows, pages]."""
    return table.gather(1, indices // PAGE) * PAGE + indices % PAGE


@dataclass
class Step:
    """One decoding step, in which each row reads one token."""

    pages: Pages
    table: Tensor
    """[rows, most pages]: each row's pages, in order."""
    last: Tensor
    """[rows]: the index of each row's new token in its stream."""
    last_on_host: np.ndarray
    """A host copy of `last` for the torch path. A CUDA graph would freeze it, so the fused path never reads it."""
    fused: bool
    layers: Iterator[int] = field(default_factory=count)
    is_all_fused: bool = True
    """True if every layer so far has run the fused kernel."""

    @cached_property
    def places(self) -> Tensor:
        return places_of(self.table, self.last[:, None])[:, 0]


class _Visible:
    """The keys that each row sees in the layers of one kind: from `first` up to its new token."""

    def __init__(self, step: Step, local_size: int | None, in_chunks: bool) -> None:
        self.step, self._local_size, self._in_chunks = step, local_size, in_chunks

    @cached_property
    def first(self) -> Tensor:
        return self._first_before(self.step.last)

    def _first_before(self, last: Any) -> Any:
        if self._local_size is None:
            return last * 0
        return last - last % self._local_size if self._in_chunks else (last - self._local_size + 1).clip(min=0)

    @cached_property
    def groups(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Groups of similar length for the torch path: their rows, their keys' places [rows, n], and the real keys."""
        step, device, groups = self.step, self.step.last.device, []
        sizes = step.last_on_host - self._first_before(step.last_on_host) + 1
        order = np.argsort(-sizes, kind="stable")
        while len(order):
            longest = int(sizes[order[0]])
            chosen, order = np.split(order, [max(_GATHERED_TOKENS[device.type] // longest, 1)])
            rows = torch.from_numpy(chosen).to(device)
            indices, last = self.first[rows, None] + torch.arange(longest, device=device), step.last[rows, None]
            # Padding repeats the row's last key, since a place that was never written may hold NaN.
            groups.append((rows, places_of(step.table[rows], indices.minimum(last)), indices <= last))
        return groups


_step: ContextVar[Step] = ContextVar("step")


@contextmanager
def paged_attention(config: Any, step: Step) -> Iterator[None]:
    """Makes the model of `config` store its keys and values in the pages and attend to them, within the block."""
    token = _step.set(step)
    try:
        with attention_named(config, _NAME):
            yield
    finally:
        _step.reset(token)


def _visible(config: Any, local_size: int | None = None, **options: Any) -> _Visible:
    return _Visible(_step.get(), local_size, is_chunked(config, local_size, options))


def _attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Visible, **options: Any
) -> tuple[Tensor, None]:
    """Attends in transformers' layout: [rows, heads, 1, head_dim] -> [rows, 1, heads, head_dim]."""
    visible, step, query = attention_mask, attention_mask.step, query[:, :, 0]
    keys, values = step.pages.write(next(step.layers), step.places, key, value)
    scale, soft_cap, sinks = scoring_of(query, options)
    if step.fused and has_kernel(key, value):
        output = attend_paged(query, keys, values, step.table, visible.first, step.last, scale, soft_cap, sinks)
        return output[:, None], None
    step.is_all_fused = False
    kv_heads, output = len(keys), query.new_empty(*query.shape[:2], values.shape[2])
    for rows, places, real in visible.groups:
        # Each pair of a key-value head and a row acts as one head.
        own_keys, own_values = (_gathered(cache, places) for cache in (keys, values))
        grouped = query[rows].unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(0, 1)[:, :, None]
        own_sinks = None if sinks is None else sinks.view(kv_heads, 1, -1).expand(-1, len(rows), -1).flatten()
        seen = real.repeat(kv_heads, 1)[:, None, None]
        mixed = through_scores(grouped, own_keys, own_values, seen, scale, soft_cap, own_sinks)
        output[rows] = mixed[:, :, 0].unflatten(0, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
    return output[:, None], None


def _gathered(cache: Tensor, places: Tensor) -> Tensor:
    """Returns the cache's entries at `places` [rows, n], as [kv_heads x rows, 1, n, head_dim]."""
    return cache.index_select(1, places.flatten()).view(-1, 1, places.shape[1], cache.shape[2])


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _visible)
