"""Chooses the target's next token, and says where an answer ends."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Sampling:
    """The sampling and stopping settings. They mean what vLLM's do, and apply in the same order."""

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
        """Chooses [rows, n] tokens from the logits. Each row has its own generator, so its batch doesn't matter.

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
        """Returns the distribution to sample from, given logits of [rows, vocabulary] after the repetition penalty."""
        scores = logits / self.temperature
        if self.min_p > 0:
            scores = MinPLogitsWarper(self.min_p)(None, scores)
        if self.top_k > 0:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        return scores.softmax(-1)
