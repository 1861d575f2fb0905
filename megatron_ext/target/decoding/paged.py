"""Runs streams whose keys and values are in pages, so that any stream can join or leave between two steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megatron_ext.errors import require
from megatron_ext.kernels.paged_attention import PAGE
from megatron_ext.target.decoding.graphs import Graphs, graph_rows
from megatron_ext.target.decoding.pages import Pages, Places, Step, paged_attention
from megatron_ext.target.decoding.prefill import pad_left, prefill_padded
from megatron_ext.target.decoding.recurrent import RecurrentCache, RecurrentSlots
from megatron_ext.target.decoding.requests import Capacity, Runner, Stream
from megatron_ext.target.model import States, Target

PREFILL_TOKENS = 16_384
"""The most tokens in one prefill, with their padding, unless a single prompt has more."""
_FREE_PADDING = {"cpu": 64, "cuda": 1024}
"""The number of padding tokens that cost about as much as one more call of the model."""
_HEADROOM = 256
"""A prompt is admitted only if every stream could then still write this many tokens, so that few are preempted."""
_LEAST_GROUP = 16
"""A prefill into a nearly full cache waits until it can take one prompt for every so many running streams."""
_TOKEN, _POSITION, _LAST, _TABLE = range(4)
"""The columns of a step's input. The page table takes the fourth column and all after it."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def prefill_group(slots: int) -> int:
    """Returns how many prompts are read at a time."""
    return max(slots // 4, min(slots, 8))


@dataclass
class _Held:
    """One stream's share of the cache."""

    pages: list[int]
    position_offset: int = 0
    recurrent: list[Tensor] = field(default_factory=list)
    slot: int | None = None


class PagedRunner(Runner):
    """A step reads one fixed input tensor and writes one fixed output, so it can be replayed from a graph."""

    def __init__(self, target: Target, capacity: Capacity, graphs: Graphs | None = None) -> None:
        super().__init__(target, capacity)
        self.pages = Pages(pages_for(capacity.tokens))
        self.recurrent: RecurrentSlots | None = None
        self.is_all_fused = False
        """True if all of the latest step's attention ran in our kernel, which a CUDA graph requires."""
        self._graphs, self._held = graphs, dict[Stream, _Held]()
        columns = _TABLE + min(pages_for(capacity.longest), self.pages.count)
        self._on_host = np.zeros((capacity.slots, columns), np.int64)
        self._inputs = torch.zeros(capacity.slots, columns, dtype=torch.long, device=target.device)
        self._outputs: States | None = None

    def wanted(self, running: int) -> int:
        return prefill_group(self.capacity.slots)

    def admit(self, waiting: list[Stream], running: list[Stream]) -> list[Stream]:
        if not waiting:
            return []
        room = self.pages.count - sum(map(_claimed_pages, running))
        fitting = int(np.cumsum([_claimed_pages(stream) for stream in waiting]).searchsorted(room, "right"))
        if not running:
            return waiting[: max(fitting, 1)]
        return waiting[:fitting] if fitting >= min(len(waiting), len(running) // _LEAST_GROUP) else []

    def prefill(self, streams: list[Stream]) -> list[States]:
        found: dict[Stream, States] = {}
        for batch in _batches_of_like_length(streams, _FREE_PADDING[self.target.device.type]):
            states = self._prefill_batch(batch)
            found |= {stream: stream.states_to_keep(states, row) for row, stream in enumerate(batch)}
        return [found[stream] for stream in streams]

    def _prefill_batch(self, streams: list[Stream]) -> States:
        target, places = self.target, list[Places]()
        for stream in streams:
            length = len(stream.tokens)
            require(
                pages_for(length) <= self.pages.free,
                f"A prompt of {length:,} tokens is more than the {self.capacity.tokens:,} that this device can cache. "
                "Lower data.max_length, or set engine.python to use several GPUs.",
            )
            held = self._held[stream] = _Held(self.pages.take(pages_for(length)))
            places.append(Places.of(torch.tensor([held.pages]), torch.arange(length)[None]))
        cache = None if target.can_rewind else RecurrentCache(config=target.decoder.config)
        prompts, images = [stream.tokens for stream in streams], [stream.request.images for stream in streams]
        padded = (pad_left([row[0] for row in rows]).to(target.device) for rows in zip(*places, strict=True))
        with self.pages.recording(target.decoder, Places(*padded)):
            states, offsets = prefill_padded(target, prompts, images, cache)
        for row, stream in enumerate(streams):
            self._held[stream].position_offset = offsets[row]
            self._held[stream].recurrent = [] if cache is None else [state[row] for state in cache.states()]
        if self._outputs is None:
            slots = self.capacity.slots
            self._outputs = States(
                *(part.new_empty(slots, part.shape[2]) for part in (states.aux_hidden_states, states.final))
            )
            self.recurrent = None if cache is None else RecurrentSlots(cache, slots)
        return states

    def make_room(self, streams: list[Stream]) -> bool:
        for stream in streams:
            held = self._held[stream]
            if len(stream.tokens) > PAGE * len(held.pages):
                if not self.pages.free:
                    return False
                held.pages += self.pages.take(1)
                if held.slot is not None:
                    self._on_host[held.slot, _TABLE + len(held.pages) - 1] = held.pages[-1]
        return True

    def release(self, stream: Stream) -> None:
        self.pages.give_back(self._held.pop(stream).pages)

    def step(self, streams: list[Stream]) -> States:
        count, inputs, held = len(streams), self._on_host, [self._held[stream] for stream in streams]
        # Streams only move towards the front, so in this order each leaves its slot before another overwrites it.
        for slot, one in enumerate(held):
            if one.slot != slot:
                self._place(slot, one)
        inputs[:count, _TOKEN] = [stream.tokens[-1] for stream in streams]
        inputs[:count, _LAST] = [len(stream.tokens) - 1 for stream in streams]
        inputs[:count, _POSITION] = inputs[:count, _LAST] + [one.position_offset for one in held]
        inputs[count:, : _TABLE + 1] = 0  # An idle row reads token 0 into page 0.
        self._inputs.copy_(torch.from_numpy(inputs))
        if self._graphs:
            rows = graph_rows(count, self.capacity.slots)
            self._graphs.run(rows, lambda: self._forward(rows))
        else:
            self._forward(count)
        assert self._outputs is not None
        return self._outputs.at(slice(count))

    def _place(self, slot: int, held: _Held) -> None:
        held.slot = slot
        self._on_host[slot, _TABLE : _TABLE + len(held.pages)] = held.pages
        if self.recurrent:
            held.recurrent = self.recurrent.place(slot, held.recurrent)

    def _forward(self, rows: int) -> None:
        target, inputs = self.target, self._inputs[:rows]
        tokens, positions = inputs[:, _TOKEN, None].contiguous(), inputs[:, _POSITION, None].contiguous()
        last, fused = inputs[:, _LAST].contiguous(), target.mode.attention == "triton"
        on_host = self._on_host[:rows, _TABLE:], self._on_host[:rows, _LAST]
        step = Step(self.pages, inputs[:, _TABLE:], last, on_host, fused)
        cache = self.recurrent.first(rows) if self.recurrent else None
        real = torch.ones_like(tokens, dtype=torch.bool)  # With no mask, transformers would wait for the device.
        with paged_attention(target.decoder.config, step):
            states = target.run(tokens, cache, position_ids=positions, attention_mask=real)
        assert self._outputs is not None
        self._outputs.aux_hidden_states[:rows] = states.aux_hidden_states[:, 0]
        self._outputs.final[:rows] = states.final[:, 0]
        self.is_all_fused = step.is_all_fused


def _claimed_pages(stream: Stream) -> int:
    return pages_for(min(len(stream.tokens) + _HEADROOM, stream.longest))


def _batches_of_like_length(streams: list[Stream], free_padding: int) -> Iterator[list[Stream]]:
    batch: list[Stream] = []
    padding = 0
    for stream in sorted(streams, key=lambda stream: -len(stream.tokens)):
        width = len((batch or [stream])[0].tokens)
        padding += width - len(stream.tokens)
        if batch and (padding > free_padding or (len(batch) + 1) * width > PREFILL_TOKENS):
            yield batch
            batch, padding = [], 0
        batch.append(stream)
    yield batch
