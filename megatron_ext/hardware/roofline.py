"""The time of one forward pass, from the bytes that it reads and the arithmetic that it does."""

from dataclasses import dataclass

from megatron_ext.hardware.rates import Rates


@dataclass(frozen=True)
class Attention:
    """One layer's attention."""

    query_width: int
    cached_bytes: float
    """The bytes of keys and values for each token."""
    window: int | None = None

    def seen(self, context: float) -> float:
        return min(context, self.window or context)


@dataclass(frozen=True)
class ModelShape:
    """The sizes that a pass's time depends on. The embedding is left out, since a pass reads few of its rows."""

    layers: int
    dense: int
    """The layers' parameters that every token passes through."""
    head: int
    attention: tuple[Attention, ...]
    experts: int = 0
    """The parameters of all routed experts."""
    chosen_fraction: float = 0.0
    """The fraction of a layer's experts that one token passes through."""
    weight_bytes: float = 2
    """The bytes of each parameter in the layers."""
    head_bytes: float = 2

    @property
    def active(self) -> float:
        return self.dense + self.chosen_fraction * self.experts

    @property
    def all_weight_bytes(self) -> float:
        return (self.dense + self.experts) * self.weight_bytes + self.head * self.head_bytes

    def experts_read(self, tokens: float) -> float:
        """Returns the parameters of the experts that any of `tokens` chooses, if each chooses at random."""
        return self.experts * (1 - (1 - self.chosen_fraction) ** tokens)

    def cached_bytes(self, context: float) -> float:
        """Returns the bytes of keys and values that one request attends to."""
        return sum(layer.cached_bytes * layer.seen(context) for layer in self.attention)


def pass_seconds(
    shape: ModelShape, rates: Rates, rows: float, tokens: float, context: float, scored: float | None = None
) -> float:
    """Returns the time of a pass over `tokens` new tokens in each of `rows` requests, which each have `context` before.

    The head scores `scored` tokens of each row, by default all. The host's time is left out, as in a CUDA graph.
    """
    new, scored_in_all = rows * tokens, rows * (tokens if scored is None else scored)

    def slower_of(read: float, flops: float, rate: float = rates.flops) -> float:
        return max(read / rates.bytes_per_s, flops / rate)

    layer_rate = rates.fp8_flops if shape.weight_bytes == 1 else rates.flops
    dense = slower_of(shape.dense * shape.weight_bytes, 2 * shape.dense * new, layer_rate)
    chosen = shape.chosen_fraction * shape.experts
    experts = slower_of(shape.experts_read(new) * shape.weight_bytes, 2 * chosen * new, layer_rate)
    head = slower_of(shape.head * shape.head_bytes, 2 * shape.head * scored_in_all) if scored_in_all else 0
    attention_flops = sum(4 * layer.query_width * layer.seen(context + tokens / 2) * new for layer in shape.attention)
    attention = slower_of(rows * shape.cached_bytes(context + tokens), attention_flops)
    return dense + experts + head + attention + shape.layers * rates.layer_s
