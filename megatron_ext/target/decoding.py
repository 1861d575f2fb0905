"""Decoding with the target: batched, with a KV cache that can take back rejected tokens."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from megatron_ext.data.chat.images import Images
from megatron_ext.errors import require
from megatron_ext.target.files import attention_layers
from megatron_ext.target.model import States, Target
from megatron_ext.target.vision import Shown

_SPARE_SLOTS = 64
_FULLNESS = 0.8
"""Dropping rows copies the whole KV cache, so finished ones idle until the batch is only this full."""


class _RoomyLayer(DynamicLayer):
    """A layer's keys and values, with room to grow. transformers' own copies them all for each new token."""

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
        self.cache.layer_class_to_replicate = _RoomyLayer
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


def pad_left(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


class TargetDecoder(KVCache):
    """The target with a KV cache."""

    def __init__(self, target: Target, count: int) -> None:
        super().__init__(count, target.device)
        self._target, self._keyed_layer = target, min(attention_layers(target.model.config))
        self._offsets: Tensor | None = None
        """[rows, 1]: how far each row's images have put its positions from its count of tokens."""
        if not target.can_rewind:
            self.cache = DynamicCache(config=target.decoder.config)

    @property
    def slots(self) -> int:
        return self.cache.get_seq_length(self._keyed_layer)

    def keep(self, rows: Tensor, dropped: Tensor | int = 0) -> None:
        self._offsets = None if self._offsets is None else self._offsets[rows]
        if self._target.can_rewind:
            super().keep(rows, dropped)
        else:
            assert isinstance(dropped, int) and not dropped, "A recurrent state can't be wound back."
            self.cache.reorder_cache(rows)
            self.lengths = self.lengths[rows]

    def start(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> States:
        """`images` has each prompt's, if any has some."""
        device, lengths = self._target.device, [len(prompt) for prompt in prompts]
        tokens = pad_left([torch.tensor(prompt) for prompt in prompts]).to(device)
        if any(images):
            return self._start_with_images(tokens, lengths, images)
        # A row's padding passes for a conversation of its own, so that the prompts need no mask.
        runs = [run for length in lengths for run in (max(lengths) - length, length) if run]
        return self._run(tokens, torch.tensor(lengths, device=device), runs)

    def feed(self, tokens: Tensor) -> States:
        return self._run(tokens, tokens.shape[1])

    def _start_with_images(self, tokens: Tensor, lengths: Sequence[int], images: Sequence[Images]) -> States:
        vision = self._target.vision
        assert vision is not None, "The target was loaded without its vision tower."
        positions, real = self.extend(torch.tensor(lengths, device=tokens.device), tokens.shape[1])
        shown = vision.shown(images, lengths)
        states = self._pass(tokens, None if vision.numbers_positions else positions, real, shown=shown)
        self._offsets = vision.position_offsets()[:, None] if vision.numbers_positions else None
        return states

    def _run(self, tokens: Tensor, added: Tensor | int, runs: Sequence[int] | None = None) -> States:
        positions, real = self.extend(added, tokens.shape[1])
        return self._pass(tokens, positions if self._offsets is None else positions + self._offsets, real, runs)

    def _pass(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        real: Tensor,
        runs: Sequence[int] | None = None,
        shown: Shown | None = None,
    ) -> States:
        states = self._target.run(tokens, self.cache, runs, shown, position_ids=positions, attention_mask=real)
        require(
            self.slots == real.shape[1],
            f"{self._target.name} did not fill its KV cache, so its answers would have no context. "
            "Generate with generate.server, and check that this release of transformers is a supported one.",
        )
        return states


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen and answers end. The settings mean what vLLM's do, and apply in its order."""

    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 and -1 keep every token."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Lowers the logits of tokens in the prompt or the answer so far, in greedy decoding too."""

    def choose(self, logits: Tensor, generators: Sequence[torch.Generator], seen: Tensor | None = None) -> Tensor:
        """[rows, n, vocabulary] -> [rows, n]. Each row has its own generator, so its batch doesn't matter.

        A repetition penalty needs `seen`, which is shaped like `logits` and marks the tokens before each position.
        """
        if self.repetition_penalty != 1:
            assert seen is not None
            lowered = torch.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
            logits = torch.where(seen, lowered, logits)
        if self.temperature == 0:
            return logits.max(-1).indices
        cumulative = self.probabilities(logits.flatten(0, 1)).double().cumsum(-1)
        draws = torch.cat([torch.rand(logits.shape[1], generator=g, dtype=torch.float64) for g in generators])
        chosen = torch.searchsorted(cumulative, draws.to(logits.device)[:, None] * cumulative[:, -1:], right=True)
        return chosen.view(logits.shape[:2])

    def probabilities(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary], after the repetition penalty -> the distribution that is sampled."""
        scores = logits / self.temperature
        if self.min_p > 0:
            scores = MinPLogitsWarper(self.min_p)(None, scores)
        if self.top_k > 0:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        return scores.softmax(-1)

    def answer_length(self, tokens: Sequence[int], checked: int = 0) -> int | None:
        """Where the answer ends, its stop token included, or None if it goes on past the `checked` first tokens."""
        for length, token in enumerate(tokens[checked:], checked + 1):
            if token in self.stop_ids or length == self.max_new_tokens:
                return length
        return None


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@dataclass(frozen=True)
class Completion:
    """The answer to the prompt `index` of a batch, its stop token included."""

    index: int
    tokens: list[int]
    states: States | None = None
    """Of all its prompt, its answer and what is `beyond`, on the host."""
    beyond: Sequence[int] = ()


def complete(
    target: Target, prompts: Sequence[Sequence[int]], sampling: Sampling, seeds: Sequence[int]
) -> list[list[int]]:
    """The target's answer to each prompt, its stop token included."""
    answers = {done.index: done.tokens for done in completions(target, prompts, sampling, seeds)}
    return [answers[index] for index in range(len(prompts))]


def completions(
    target: Target,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    context: int = sys.maxsize,
    with_states: bool = False,
    beyond: int = 0,
    images: Sequence[Images] = (),
) -> Iterator[Completion]:
    """Yields each answer as it ends, which it also does on filling the `context`. Finished rows leave the batch.

    `with_states`, a row stays for one more step, which gives its last token's. It writes `beyond` tokens past its end.
    """
    rows, generators = TargetDecoder(target, len(prompts)), seeded(seeds)
    answers: list[list[int]] = [[] for _ in prompts]
    active, ended = list(range(len(prompts))), set[int]()
    ends: list[int | None] = [None] * len(prompts)

    def completion(index: int, states: States | None = None) -> Completion:
        end = ends[index] or len(answers[index])
        return Completion(index, answers[index][:end], states, answers[index][end:])

    states = rows.start(prompts, images)
    recorder = _Recorder([len(prompt) for prompt in prompts]) if with_states else None
    seen = _tokens_in(prompts, len(target.head.weight), target.device) if sampling.repetition_penalty != 1 else None
    while True:
        if recorder:
            yield from (completion(index, kept) for index, kept in recorder.add(active, states, ended))
        tokens = sampling.choose(target.head.logits(states.final[:, -1:]), [generators[i] for i in active], seen)
        if seen is not None:
            seen.scatter_(2, tokens[..., None], True)
        going = []
        for row, (index, token) in enumerate(zip(active, tokens[:, 0].tolist(), strict=True)):
            if index in ended:
                continue
            answer = answers[index]
            answer.append(token)
            end = ends[index] = ends[index] or sampling.answer_length(answer, checked=len(answer) - 1)
            if (end and len(answer) >= end + beyond) or len(prompts[index]) + len(answer) >= context:
                ended.add(index)
            if recorder or index not in ended:
                going.append(row)
            else:
                yield completion(index)
        if not going:
            return
        is_full = rows.slots >= context  # An idle row would run past the last position.
        if len(going) <= _FULLNESS * len(active) or is_full:
            kept = torch.tensor(going, device=target.device)
            rows.keep(kept)
            tokens, active = tokens[kept], [active[row] for row in going]
            seen = None if seen is None else seen[kept]
        states = rows.feed(tokens)


class _Recorder:
    """Each row's states so far, on the host."""

    def __init__(self, prompt_lengths: list[int]) -> None:
        self._prompt_lengths = prompt_lengths
        self._pieces: dict[int, list[tuple[Tensor, Tensor]]] = {index: [] for index in range(len(prompt_lengths))}

    def add(self, active: list[int], states: States, ended: set[int]) -> Iterator[tuple[int, States]]:
        """Takes a step's states. They are the last of the rows that had `ended` before it, which it yields."""
        for index, taps, final in zip(active, states.taps.cpu(), states.final.cpu(), strict=True):
            if index not in self._pieces:
                continue
            real = slice(None) if self._pieces[index] else slice(-self._prompt_lengths[index], None)
            self._pieces[index].append((taps[real], final[real]))
            if index in ended:
                yield index, States(*map(torch.cat, zip(*self._pieces.pop(index), strict=True)))


def _tokens_in(prompts: Sequence[Sequence[int]], vocab_size: int, device: torch.device) -> Tensor:
    """[rows, 1, vocabulary]: whether each prompt has each token."""
    seen = torch.zeros(len(prompts), 1, vocab_size, dtype=torch.bool)
    for row, prompt in zip(seen, prompts, strict=True):
        row[0, list(prompt)] = True
    return seen.to(device)
