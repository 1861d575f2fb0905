"""Decoding with the target: batched, with a KV cache that can take back rejected tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, TopPLogitsWarper

from megatron_ext.target.model import States, Target


class KVCache:
    """Sequences of unequal length in a KV cache.

    All rows end at the cache's last slot, with padding only in front, so that a sliding window counts real tokens.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.cache = DynamicCache()
        self.lengths = torch.zeros(count, dtype=torch.long, device=device)

    def extend(self, added: Tensor | int, width: int) -> tuple[Tensor, Tensor]:
        """Makes room for `width` slots, of which the last `added` are real.

        Returns their positions [rows, width], and which of all slots are real [rows, slots].
        """
        self.lengths = self.lengths + added
        slots = self.cache.get_seq_length() + width
        positions = torch.arange(-slots, 0, device=self.lengths.device) + self.lengths[:, None]
        return positions[:, -width:].clamp(min=0), positions >= 0

    def keep(self, rows: Tensor, dropped: Tensor | int = 0) -> None:
        """Keeps only `rows`, each without its last `dropped` tokens."""
        lengths = self.lengths[rows] - dropped
        ends = self.cache.get_seq_length() - (self.lengths[rows] - lengths)
        slots = (torch.arange(-int(lengths.max()), 0, device=rows.device) + ends[:, None]).clamp(min=0)
        for layer in self.cache.layers:
            heads = torch.arange(layer.keys.shape[1], device=rows.device)
            index = rows[:, None, None], heads[:, None], slots[:, None]
            layer.keys, layer.values = layer.keys[index], layer.values[index]
        self.lengths = lengths


def pad_left(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


class TargetDecoder(KVCache):
    def __init__(self, target: Target, count: int) -> None:
        super().__init__(count, target.device)
        self._target = target

    def start(self, prompts: Sequence[Sequence[int]]) -> States:
        device = self._target.device
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        return self.feed(pad_left([torch.tensor(prompt, device=device) for prompt in prompts]), lengths)

    def feed(self, tokens: Tensor, added: Tensor | None = None) -> States:
        positions, real = self.extend(tokens.shape[1] if added is None else added, tokens.shape[1])
        return self._target.run(tokens, position_ids=positions, attention_mask=real, cache=self.cache)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 0.0
    top_p: float = 1.0

    def choose(self, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """[rows, n, vocabulary] -> [rows, n]. Each row has its own generator, so its batch doesn't matter."""
        if self.temperature == 0:
            return logits.max(-1).indices
        scores = logits.flatten(0, 1) / self.temperature
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        cumulative = scores.softmax(-1).double().cumsum(-1)
        draws = torch.cat([torch.rand(logits.shape[1], generator=g, dtype=torch.float64) for g in generators])
        chosen = torch.searchsorted(cumulative, draws.to(logits.device)[:, None] * cumulative[:, -1:], right=True)
        return chosen.view(logits.shape[:2])

    def answer_length(self, tokens: Sequence[int]) -> int | None:
        """Where the answer ends, its stop token included, or None if it goes on."""
        for length, token in enumerate(tokens, 1):
            if token in self.stop_ids or length == self.max_new_tokens:
                return length
        return None


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def complete(
    target: Target, prompts: Sequence[Sequence[int]], sampling: Sampling, seeds: Sequence[int]
) -> list[list[int]]:
    """The target's answer to each prompt, its stop token included. A finished row leaves the batch."""
    rows, generators = TargetDecoder(target, len(prompts)), seeded(seeds)
    answers: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    states = rows.start(prompts)
    while True:
        tokens = sampling.choose(target.head.logits(states.final[:, -1:]), [generators[i] for i in active])
        for index, token in zip(active, tokens[:, 0].tolist(), strict=True):
            answers[index].append(token)
        going = [row for row, index in enumerate(active) if sampling.answer_length(answers[index]) is None]
        if not going:
            return answers
        if len(going) < len(active):
            kept = torch.tensor(going, device=target.device)
            rows.keep(kept)
            tokens, active = tokens[kept], [active[row] for row in going]
        states = rows.feed(tokens)
