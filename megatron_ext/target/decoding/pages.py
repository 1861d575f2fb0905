"""The paged KV cache, and the attention of a decoding step over it.

The cache keeps what each attention call is given. So it needs no knowledge of a family's own cache format.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megatron_ext.kernels.paged_attention import PAGE, attend_paged
from megatron_ext.kernels.torch_paged_attention import PagePlan, attend_by_page, plan_pages
from megatron_ext.target.attention import attention_named, has_kernel, is_chunked, scoring_of
from megatron_ext.target.fusion import Fusion, applied

_NAME = "megatron_eagle_paged"


class Places(NamedTuple):
    """The places of some tokens in the cache. Both are [batch, length]."""

    pages: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, table: Tensor, indices: Tensor) -> Self:
        """Finds the tokens `indices` of streams whose pages are the rows of `table`."""
        return cls(table.gather(1, indices // PAGE), indices % PAGE)


class Pages:
    """Every attention layer's keys and values, each [pages, kv_heads, PAGE, head_dim].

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
        return sum(part[0, :, 0].nbytes for layer in self.layers for part in layer)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += pages

    def write(self, layer: int, places: Places, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [batch, kv_heads, length, head_dim] at `places`. Returns all of the layer's cache."""
        if layer == len(self.layers):
            self.layers.append((_zeroed_cache(keys, self.count + 1), _zeroed_cache(values, self.count + 1)))
        for cache, new in zip(self.layers[layer], (keys, values), strict=True):
            cache[places.pages, :, places.offsets] = new.transpose(1, 2)
        return self.layers[layer]

    @contextmanager
    def recording(self, decoder: nn.Module, places: Places) -> Iterator[None]:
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


def _zeroed_cache(like: Tensor, pages: int) -> Tensor:
    """The torch path multiplies a page's unwritten values by zero, so they must not be NaN."""
    shape = pages, like.shape[1], PAGE, like.shape[3]
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    # numpy's zeros take no memory until they are written, and torch's do.
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


@dataclass
class Step:
    """One decoding step, in which each row reads one token."""

    pages: Pages
    table: Tensor
    """[rows, most pages]: each row's pages, in order."""
    last: Tensor
    """[rows]: the index of each row's new token in its stream."""
    on_host: tuple[np.ndarray, np.ndarray]
    """The same two, for the torch path. A CUDA graph would freeze them, so the fused path never reads them."""
    fused: bool
    layers: Iterator[int] = field(default_factory=count)
    is_all_fused: bool = True
    """True if every layer so far has run the fused kernel."""

    @cached_property
    def places(self) -> Places:
        return Places.of(self.table, self.last[:, None])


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
    def plan(self) -> PagePlan:
        table, last = self.step.on_host
        return plan_pages(table, self._first_before(last), last, self.step.last.device)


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
    scoring = scoring_of(query, options)
    if step.fused and has_kernel(key, value):
        return attend_paged(query, keys, values, step.table, visible.first, step.last, *scoring)[:, None], None
    step.is_all_fused = False
    return attend_by_page(query, keys, values, visible.plan, *scoring)[:, None], None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _visible)
