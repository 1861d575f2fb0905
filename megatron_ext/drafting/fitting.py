"""What a draft's start is fitted with: a sample of the target's states, ridge regression, and codes for tokens."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.features.batch import Batch

CHUNK_ROWS = 4096
"""A fit needs only sums of products, so no more tokens than these are ever widened to fp32 at once."""
_BANDS = 6
_MOST_TURN = 3.5
"""In radians, over a typical conversation."""


def sample_tokens(width: int) -> int:
    """A fit has a width of inputs for each tap, and wants several tokens for each. Each rank's host holds them all."""
    return min(14 * width, 60_000)


@dataclass(frozen=True)
class Transitions:
    """Tokens with their taps, and what came on either side. The wide tensors are on the host."""

    tokens: Tensor
    before: Tensor
    after: Tensor
    aux_hidden_states: Tensor
    next_final: Tensor
    """The target's last state at the token after, which is what a draft's first guess has to match."""
    typical_length: float

    @classmethod
    def of(cls, conversations: Iterable[Batch]) -> Self:
        parts = []
        for batch in conversations:
            tokens, states = batch.tokens, batch.target_states
            parts.append(
                (
                    tokens[:-1],
                    tokens.roll(1)[:-1],
                    tokens[1:],
                    states.aux_hidden_states[:-1].cpu(),
                    states.final[1:].cpu(),
                )
            )
        tokens, before, after, taps, next_final = map(torch.cat, zip(*parts, strict=True))
        return cls(tokens, before, after, taps, next_final, len(tokens) / len(parts))

    def chunks(self) -> Iterator["Transitions"]:
        """In fp32, on the tokens' device."""
        for start in range(0, len(self.tokens), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            wide = (states[rows].to(self.tokens.device).float() for states in (self.aux_hidden_states, self.next_final))
            ids = self.tokens[rows], self.before[rows], self.after[rows]
            yield Transitions(*ids, next(wide), next(wide), self.typical_length)


class LeastSquares:
    """Ridge regression, from rows that come a chunk at a time."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._lower = torch.zeros(inputs, inputs, device=device)
        """The inputs' Gram matrix is symmetric, so only its blocks up to the diagonal are summed."""
        self._cross = torch.zeros(inputs, outputs, device=device)

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        band = math.ceil(inputs.shape[1] / _BANDS)
        for start in range(0, inputs.shape[1], band):
            rows, columns = slice(start, start + band), slice(start + band)
            self._lower[rows, columns].addmm_(inputs[:, rows].T, inputs[:, columns])
        self._cross.addmm_(inputs.T, outputs)

    def gram(self, inputs: slice = slice(None)) -> Tensor:
        lower = self._lower[inputs, inputs]
        return lower.tril().add_(lower.tril(-1).T)

    def solve(self, ridge: float, inputs: slice = slice(None), outputs: slice = slice(None)) -> Tensor:
        """[inputs, outputs], for some of each or for all."""
        return torch.linalg.solve(_with_ridge(self.gram(inputs), ridge), self._cross[inputs, outputs])


class Codes:
    """Short random codes for tokens, which are as unlike each other as the width allows."""

    def __init__(self, embedding: Tensor, tokens: Tensor) -> None:
        chunks = (embedded(embedding, chunk) for chunk in tokens.split(CHUNK_ROWS))
        self._moments = sum(chunk.T @ chunk for chunk in chunks) / torch.tensor(len(tokens))
        self._spread = torch.linalg.cholesky(_with_ridge(self._moments.clone(), ridge=0.05), upper=True)

    def new(self, width: int) -> Tensor:
        """[hidden, width]: maps a normed embedding to coordinates of about unit size."""
        directions = torch.randn(len(self._spread), width).to(self._spread.device)
        whitened = torch.linalg.solve_triangular(self._spread, directions, upper=True)
        return whitened / (whitened * (self._moments @ whitened)).sum(0).sqrt()


def saying(head: Tensor, rows: Tensor, embedding: Tensor, vocabulary: Tensor) -> Tensor:
    """[hidden, hidden]: maps a direction to the state whose logits are the tokens' normed embeddings along it.

    It is fitted over these `rows` of the `head`, whose tokens `vocabulary` gives.
    """
    chunks = rows.split(CHUNK_ROWS)
    mean = sum(head[chunk].float().sum(0) for chunk in chunks) / len(rows)
    fit = LeastSquares(head.shape[1], head.shape[1], head.device)
    for chunk in chunks:
        fit.add(head[chunk].float() - mean, embedded(embedding, vocabulary[chunk]))
    return fit.solve(ridge=0.05)


def slow_and_fast(frequencies: Tensor, typical_length: float, most_slow: int) -> tuple[Tensor, Tensor]:
    """A head's dimensions that RoPE barely turns, and the others. It pairs i with i + head_dim / 2, fastest first."""
    half = len(frequencies)
    pairs = int((frequencies * typical_length <= _MOST_TURN).sum())
    pairs = min(max(pairs, half // 4, 1), 3 * half // 4, most_slow // 2)
    dimensions = torch.arange(2 * half).view(2, half)
    return dimensions[:, half - pairs :].flatten(), dimensions[:, : half - pairs].flatten()


def unit(rows: Tensor) -> Tensor:
    return F.rms_norm(rows, rows.shape[-1:])


def embedded(embedding: Tensor, tokens: Tensor) -> Tensor:
    """Normed, in fp32."""
    return unit(embedding[tokens].float())


def _with_ridge(gram: Tensor, ridge: float) -> Tensor:
    """In place."""
    gram.diagonal().add_(ridge * gram.diagonal().mean() + torch.finfo(gram.dtype).tiny)
    return gram
