"""The plain decoder: a left-padded batch in transformers' own KV cache, with the model's own attention.

No sequence can join a running batch. This decoder serves the models that can't use the paged cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, DynamicLayer

from megatron_ext.data.chat.images import Images
from megatron_ext.errors import require
from megatron_ext.target.decoding.prefill import prefill_padded
from megatron_ext.target.decoding.requests import Capacity, Runner, Stream
from megatron_ext.target.files import attention_layers
from megatron_ext.target.model import States, Target

_SPARE_SLOTS = 64


class _GrowingLayer(DynamicLayer):
    """A layer's keys and values, with room to grow. transformers' own layer copies them all for each new token."""

    _buffers: Sequence[Tensor] = ()
    _given: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        old = self.keys, self.values
        start, stop = old[0].shape[2], old[0].shape[2] + keys.shape[2]
        if old[0] is not self._given or stop > self._buffers[0].shape[2]:  # `KVCache.keep` replaces the keys.
            self._buffers = [F.pad(part, (0, 0, 0, stop - start + _SPARE_SLOTS)) for part in old]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        self._given = self.keys
        return self.keys, self.values


class KVCache:
    """Sequences of unequal length in a KV cache.

    All rows end at the cache's last slot, with padding only in front, so that a sliding window counts real tokens.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.cache = DynamicCache()
        self.cache.layer_class_to_replicate = _GrowingLayer
        self.lengths = torch.zeros(count, dtype=torch.long, device=device)

    @property
    def slots(self) -> int:
        return self.cache.get_seq_length()

    def extend(self, added: Tensor | int, width: int) -> tuple[Tensor, Tensor]:
        """Makes room for `width` slots, of which the last `added` are real.

        Returns their positions [rows, width], and which of all slots are real [rows, slots].
        """
        self.lengths = self.lengths + added
        slots = self.slots + width
        positions = torch.arange(-slots, 0, device=self.lengths.device) + self.lengths[:, None]
        return positions[:, -width:].clamp(min=0), positions >= 0

    def keep(self, rows: Tensor, dropped: Tensor | int = 0) -> None:
        """Keeps only `rows`, each without its last `dropped` tokens."""
        lengths = self.lengths[rows] - dropped
        ends = self.slots - (self.lengths[rows] - lengths)
        slots = (torch.arange(-int(lengths.max()), 0, device=rows.device) + ends[:, None]).clamp(min=0)
        for layer in self.cache.layers:
            heads = torch.arange(layer.keys.shape[1], device=rows.device)
            index = rows[:, None, None], heads[:, None], slots[:, None]
            layer.keys, layer.values = layer.keys[index], layer.values[index]
        self.lengths = lengths


class TargetDecoder(KVCache):
    """The target with a KV cache."""

    def __init__(self, target: Target, count: int) -> None:
        super().__init__(count, target.device)
        self._target, self._keyed_layer = target, min(attention_layers(target.model.config))
        self._offsets = self.lengths.new_zeros(count, 1)
        """[rows, 1]: each row's position minus its token count. Only images make this differ from 0."""
        if not target.can_rewind:
            self.cache = DynamicCache(config=target.decoder.config)

    @property
    def slots(self) -> int:
        return self.cache.get_seq_length(self._keyed_layer)

    def keep(self, rows: Tensor, dropped: Tensor | int = 0) -> None:
        self._offsets = self._offsets[rows]
        if self._target.can_rewind:
            super().keep(rows, dropped)
        else:
            assert isinstance(dropped, int) and not dropped, "A recurrent state can't be wound back."
            self.cache.reorder_cache(rows)
            self.lengths = self.lengths[rows]

    def start(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> States:
        """Reads the prompts. `images` has each prompt's images, if any prompt has some."""
        _, real = self.extend(torch.tensor(list(map(len, prompts)), device=self._target.device), max(map(len, prompts)))
        states, offsets = prefill_padded(self._target, prompts, images, self.cache)
        self._offsets = torch.tensor(offsets, device=self._target.device)[:, None]
        self._require_filled(real)
        return states

    def feed(self, tokens: Tensor) -> States:
        positions, real = self.extend(tokens.shape[1], tokens.shape[1])
        states = self._target.run(tokens, self.cache, position_ids=positions + self._offsets, attention_mask=real)
        self._require_filled(real)
        return states

    def _require_filled(self, real: Tensor) -> None:
        require(
            self.slots == real.shape[1],
            f"{self._target.name} did not fill its KV cache, so its answers would have no context. "
            "Generate with generate.server, and check that this release of transformers is a supported one.",
        )


class PaddedRunner(Runner):
    """Runs one padded batch at a time. Finished streams leave it, and the next batch starts when it is empty."""

    def __init__(self, target: Target, capacity: Capacity) -> None:
        super().__init__(target, capacity)
        self._decoder = TargetDecoder(target, 0)
        self._rows: dict[Stream, int] = {}

    def wanted(self, running: int) -> int:
        return 0 if running else self.capacity.slots

    def admit(self, waiting: list[Stream], running: list[Stream]) -> list[Stream]:
        longest = 0
        for count, stream in enumerate(waiting):
            longest = max(longest, stream.longest)
            if count and (count + 1) * longest > self.capacity.tokens:
                return waiting[:count]
        return waiting

    def prefill(self, streams: list[Stream]) -> list[States]:
        self._decoder = TargetDecoder(self.target, len(streams))
        self._rows = {stream: row for row, stream in enumerate(streams)}
        prompts, images = [stream.tokens for stream in streams], [stream.request.images for stream in streams]
        states = self._decoder.start(prompts, images)
        return [stream.states_to_keep(states, row) for row, stream in enumerate(streams)]

    def step(self, streams: list[Stream]) -> States:
        device = self.target.device
        if streams != list(self._rows):
            self._decoder.keep(torch.tensor([self._rows[stream] for stream in streams], device=device))
            self._rows = {stream: row for row, stream in enumerate(streams)}
        tokens = torch.tensor([stream.tokens[-1:] for stream in streams], device=device)
        return self._decoder.feed(tokens).at(slice(None), 0)
