"""Tools for fitting a new draft's weights: a sample of the target's states, ridge regression, and token codes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.features.batch import Batch

CHUNK_ROWS = 4096
"""A fit needs only sums of products, so at most this many tokens are converted to fp32 at once."""
_BANDS = 6
_MOST_TURN = 3.5
"""A RoPE dimension is slow if it turns by at most this many radians over a typical conversation."""


def sample_tokens(width: int) -> int:
    """Returns how many tokens to fit on.

    A fit has `width` inputs for each auxiliary hidden state, and needs several tokens for each input. The limit is
    there because each rank holds the whole sample in host memory.
    """
    return min(40 * width, 60_000)


@dataclass(frozen=True)
class Transitions:
    """Tokens with their hidden states, and the token before and after each. The hidden states are on the host."""

    tokens: Tensor
    before: Tensor
    after: Tensor
    aux_hidden_states: Tensor
    next_final: Tensor
    """The target's final hidden state at the next token, which the draft must match for its first draft token."""
    typical_length: float

    @classmethod
    def of(cls, conversations: Iterable[Batch]) -> Self:
        parts = []
        for batch in conversations:
            tokens, states = batch.tokens, batch.target_states
            aux_hidden_states, next_final = states.aux_hidden_states[:-1].cpu(), states.final[1:].cpu()
            parts.append((tokens[:-1], tokens.roll(1)[:-1], tokens[1:], aux_hidden_states, next_final))
        tokens, before, after, aux_hidden_states, next_final = map(torch.cat, zip(*parts, strict=True))
        return cls(tokens, before, after, aux_hidden_states, next_final, len(tokens) / len(parts))

    def chunks(self) -> Iterator["Transitions"]:
        """Yields the sample in chunks, with the states in fp32 on the tokens' device."""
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
        """Returns the fitted weights, [inputs, outputs]. The slices restrict the fit to some inputs and outputs."""
        return torch.linalg.solve(_with_ridge(self.gram(inputs), ridge), self._cross[inputs, outputs])


class Codes:
    """Short random codes for tokens, which differ from each other as much as their width allows."""

    def __init__(self, embedding: Tensor, tokens: Tensor) -> None:
        chunks = (embedded(embedding, chunk) for chunk in tokens.split(CHUNK_ROWS))
        self._moments = sum(chunk.T @ chunk for chunk in chunks) / torch.tensor(len(tokens))
        self._spread = torch.linalg.cholesky(_with_ridge(self._moments.clone(), ridge=0.05), upper=True)

    def new(self, width: int) -> Tensor:
        """Returns a [hidden, width] matrix that maps a normed embedding to coordinates of about unit size."""
        directions = torch.randn(len(self._spread), width).to(self._spread.device)
        whitened = torch.linalg.solve_triangular(self._spread, directions, upper=True)
        return whitened / (whitened * (self._moments @ whitened)).sum(0).sqrt()


def fit_logit_map(head: Tensor, rows: Tensor, embedding: Tensor, vocabulary: Tensor) -> Tensor:
    """Returns a [hidden, hidden] matrix that maps a direction in embedding space to a state for the head.

    That state gives each token a logit equal to its normed embedding's component along the direction. The map is fitted
    over these `rows` of the `head`, whose tokens `vocabulary` gives.
    """
    chunks = rows.split(CHUNK_ROWS)
    mean = sum(head[chunk].float().sum(0) for chunk in chunks) / len(rows)
    fit = LeastSquares(head.shape[1], head.shape[1], head.device)
    for chunk in chunks:
        fit.add(head[chunk].float() - mean, embedded(embedding, vocabulary[chunk]))
    return fit.solve(ridge=0.05)


def slow_and_fast(frequencies: Tensor, typical_length: float, most_slow: int) -> tuple[Tensor, Tensor]:
    """Returns the dimensions of a head that RoPE barely turns, and then the others.

    RoPE pairs dimension i with i + head_dim / 2, and the fastest pair comes first.
    """
    half = len(frequencies)
    pairs = int((frequencies * typical_length <= _MOST_TURN).sum())
    pairs = min(max(pairs, half // 4, 1), 3 * half // 4, most_slow // 2)
    dimensions = torch.arange(2 * half).view(2, half)
    return dimensions[:, half - pairs :].flatten(), dimensions[:, : half - pairs].flatten()


def unit(rows: Tensor) -> Tensor:
    return F.rms_norm(rows, rows.shape[-1:])


def embedded(embedding: Tensor, tokens: Tensor) -> Tensor:
    """Returns the tokens' normed embeddings, in fp32."""
    return unit(embedding[tokens].float())


def _with_ridge(gram: Tensor, ridge: float) -> Tensor:
    """Adds the ridge term to the Gram matrix, in place."""
    gram.diagonal().add_(ridge * gram.diagonal().mean() + torch.finfo(gram.dtype).tiny)
    return gram
