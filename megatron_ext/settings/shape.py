"""Chooses an autoregressive draft's vocabulary, MLP and layers by the speed that an engine will serve it at.

A larger draft accepts more, and takes longer to run. The gains were measured on a small target, as docs/defaults.md
describes. The time is that of `hardware.rounds`.
"""

import itertools
import math
from dataclasses import dataclass

from megatron_ext.drafting.spec import Spec
from megatron_ext.evaluation.config import USUAL_DRAFT_TOKENS
from megatron_ext.hardware.roofline import Attention, ModelShape
from megatron_ext.hardware.rounds import DraftShape, Server

MOST_SHARE = 0.065
"""A draft has at most this share of the weights that the target reads, so it stays fast where memory is slow."""
_LEAST_VOCABULARY = 1024
_VOCABULARY_GAIN, _MLP_GAIN, _LAYER_GAIN = 0.025, 0.01, 0.023
"""The shares by which the acceptance length grows when each is doubled."""
_MEASURED_AT = 5e6
"""The answer tokens of the runs that measured the gains. A wider MLP gains less from fewer."""


@dataclass(frozen=True)
class Shape:
    """The sizes that the rule chooses."""

    vocab_size: int
    intermediate_size: int
    layers: int

    def relative_acceptance(self, tokens: float) -> float:
        """Returns a number that is proportional to the acceptance length after training on that many tokens."""
        mlp_gain = _MLP_GAIN * (tokens / _MEASURED_AT) ** 0.25
        gains = (self.vocab_size, _VOCABULARY_GAIN), (self.intermediate_size, mlp_gain), (self.layers, _LAYER_GAIN)
        return math.prod((1 + gain) ** math.log2(size) for size, gain in gains)

    def served(self, spec: Spec) -> DraftShape:
        """Returns the EAGLE-3 draft with these sizes, and with the attention and the taps of `spec`."""
        width, query, key = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        layer = width * (2 * query + 2 * key + 3 * self.intermediate_size)
        dense = self.layers * layer + width * (query + 2 * key)  # The first layer reads the embedding too.
        body = ModelShape(self.layers, dense, self.vocab_size * width, (Attention(query, 4 * key),) * self.layers)
        return DraftShape(body, fc=len(spec.taps) * width**2)


def fastest_shape(server: Server, spec: Spec, widest_mlp: int, tokens: float, given: dict[str, int]) -> Shape:
    """Returns the shape with the most estimated tokens/s. It keeps the `given` sizes, which are by field."""
    choices = {
        "vocab_size": _sizes(_LEAST_VOCABULARY, spec.target_vocab_size, 1024),
        "intermediate_size": _sizes(spec.hidden_size, widest_mlp, 64),
        "layers": [1, 2],
    } | {name: [size] for name, size in given.items()}
    shapes = [Shape(*sizes) for sizes in itertools.product(*choices.values())]
    limit = MOST_SHARE * (server.target.active + server.target.head)

    def is_small(shape: Shape) -> bool:
        draft = shape.served(spec)
        return draft.body.dense + draft.body.head + draft.fc <= limit

    def speed(shape: Shape) -> float:
        return shape.relative_acceptance(tokens) / server.round_seconds(shape.served(spec), USUAL_DRAFT_TOKENS)

    return max(filter(is_small, shapes), key=speed, default=shapes[0])


def _sizes(least: int, most: int, unit: int) -> list[int]:
    """Returns both ends, and the multiples of `unit` between them that are 4, 5, 6 or 7 times a power of two.

    Such sizes suit a GPU's tiles, and split evenly over tensor-parallel ranks.
    """
    round_sizes = (quarters << power for power in range(most.bit_length()) for quarters in range(4, 8))
    return [min(least, most), *(size for size in round_sizes if size % unit == 0 and least < size < most), most]
