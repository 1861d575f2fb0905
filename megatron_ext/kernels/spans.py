"""Describes the keys that each query sees. Both paths use this, and neither keeps a mask over all pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

_SEGMENT_ROWS = 256


@dataclass(frozen=True)
class Segment:
    """Consecutive query rows of one conversation, and the keys from `start` up to `stop` that hold all they see."""

    rows: int
    start: int
    stop: int


def plan_segments(first: np.ndarray, last: np.ndarray) -> list[Segment]:
    """Cuts the rows of `Spans` wherever neighbours share no key, and then into runs of bounded length."""
    first = np.minimum.accumulate(first[::-1])[::-1]
    groups = np.split(np.arange(len(first)), np.flatnonzero(first[1:] > last[:-1]) + 1)
    runs = [run for rows in groups if len(rows) for run in np.array_split(rows, math.ceil(len(rows) / _SEGMENT_ROWS))]
    return [Segment(len(run), int(first[run[0]]), int(last[run[-1]]) + 1) for run in runs]


@dataclass(frozen=True)
class Spans:
    """The keys that each query sees in one packed buffer: row r sees `first[r]` to `last[r]`, both included.

    Both are int32, and neither may fall from one row to the next, unless `first_falls`. Every row sees a key.
    """

    first: Tensor
    last: Tensor
    segments: Sequence[Segment]
    """A coarse copy of the spans on the host, so that the torch path never waits for the device."""
    first_falls: bool = False
    """True if `first` may decrease, as when a window slides within each block and steps back for the next."""
    derived: dict[object, list[Tensor]] = field(default_factory=dict, init=False, repr=False)
    """A cache of what a path derives from the spans, kept for the next depth or layer."""

    @classmethod
    def of(cls, first: np.ndarray, last: np.ndarray, device: torch.device) -> Self:
        if (first > last).any() or (np.diff(last) < 0).any():
            raise ValueError("Each span must hold a key, and its end may not fall from one row to the next.")
        ends = (torch.from_numpy(end.astype(np.int32)).to(device, non_blocking=True) for end in (first, last))
        return cls(next(ends), next(ends), plan_segments(first, last), bool((np.diff(first) < 0).any()))

    @classmethod
    def causal(cls, lengths: Sequence[int], device: torch.device, window: int | None = None) -> Self:
        """Returns causal spans for packed conversations. Each token sees at most `window` tokens, itself included."""
        first, last = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths), np.arange(sum(lengths))
        return cls.of(first if window is None else np.maximum(first, last - window + 1), last, device)


@dataclass(frozen=True)
class Context:
    """The keys and values that all queries share, each [tokens, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor
    grads: tuple[Tensor, Tensor] | None = None
    """Contiguous buffers that each backward pass adds the two gradients to. With None, autograd gets them."""

    @classmethod
    def accumulating(cls, keys: Tensor, values: Tensor) -> Self:
        """Returns a context for many backward passes over the same keys, whose gradients then add up in fp32."""
        wide = torch.promote_types(keys.dtype, torch.float32)
        grads = keys.new_zeros(keys.shape, dtype=wide), values.new_zeros(values.shape, dtype=wide)
        return cls(keys.detach(), values.detach(), grads)


@dataclass(frozen=True)
class OwnKeys:
    """Keys and values that the queries bring themselves, each [sets, rows, kv_heads, head_dim].

    The rows come in whole blocks, and in every set a row sees the keys of its block. An EAGLE-3 chain is a block of
    one row, with a set for each depth. A drafter that proposes in parallel has one set, and a block for each anchor.
    """

    keys: Tensor
    values: Tensor
    block: int = 1
    causal: bool = False
    """True if a row doesn't see the later rows of its block."""
