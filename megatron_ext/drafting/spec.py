"""A draft's shape, and the checks that it fits the target."""

import math
from dataclasses import Field, dataclass, replace
from typing import Any, ClassVar, Protocol

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.layers import rope_like
from megatron_ext.errors import require
from megatron_ext.kernels.trial import Sizes
from megatron_ext.target.files import TargetFiles

_TAPS = 5


class Spec(Sizes, Protocol):
    """A draft's shape: a dataclass of JSON values, with at least these fields and the `Sizes`.

    Each checkpoint stores it.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def taps(self) -> list[int]:
        """The layers of the auxiliary hidden states, as rising indices into transformers' `hidden_states`."""

    @property
    def target_vocab_size(self) -> int: ...


@dataclass(frozen=True)
class DecoderSpec:
    """The shape of a draft that is a stack of decoder layers."""

    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: dict[str, Any]
    max_positions: int
    target_vocab_size: int
    vocab_size: int
    taps: list[int]
    """The layers whose inputs are the auxiliary hidden states. One past the last layer means its unnormed output."""
    layers: int = 1
    window: int | None = None
    """A query sees the keys that are fewer than this many positions from it."""


def shape_like(target: TargetFiles, draft: DraftConfig) -> dict[str, Any]:
    """Returns a `DecoderSpec`'s fields for this target, except `taps` and `layers`, which each method chooses."""
    config = target.config
    heads, kv_heads = _heads(config)
    return {
        "hidden_size": config.hidden_size,
        "intermediate_size": draft.intermediate_size or mlp_width(config),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": target.head_dim,
        "eps": getattr(config, "rms_norm_eps", 1e-6),
        "rope": rope_like(config),
        "max_positions": getattr(config, "max_position_embeddings", 8192),
        "target_vocab_size": config.vocab_size,
        "vocab_size": min(draft.vocab_size or config.vocab_size, config.vocab_size),
        "window": draft.window,
    }


def spread_taps(layers: int) -> list[int]:
    """Returns a new draft's taps, which are DeepSpec's: five layer outputs, spread evenly from 1 to L - 3."""
    require(layers >= 4, f"The target has {layers} layers, and the default taps need 4. Set draft.taps=[i,j].")
    return sorted({round(1 + place * (layers - 4) / (_TAPS - 1)) + 1 for place in range(_TAPS)})


def mlp_width(config: Any) -> int:
    """Returns the MLP width of the target with this config, or 4 x hidden if its layers have no single width."""
    width = getattr(config, "intermediate_size", None)
    return width if isinstance(width, int) else 4 * config.hidden_size


def _heads(config: Any) -> tuple[int, int]:
    """Returns the target's numbers of query and key-value heads, or the nearest below that a Llama config allows.

    Llama's head count must divide the hidden size. The counts are also chosen so that the draft splits over any number
    of GPUs that the target does.
    """
    hidden, most = config.hidden_size, config.num_attention_heads
    step = math.gcd(hidden, most)
    heads = next(count for count in range(most, 0, -step) if hidden % count == 0)
    return heads, math.gcd(heads, getattr(config, "num_key_value_heads", None) or most)


def block_of(spec: Spec) -> int | None:
    """Returns how many draft tokens a block drafter proposes at once, or None for an autoregressive draft."""
    return getattr(spec, "depth", None)


def as_in_loss[S: Spec](spec: S, config: DraftConfig) -> S:
    """Returns the spec with only the head rows that the loss reads, for estimating costs and testing kernels."""
    return replace(spec, vocab_size=min(spec.vocab_size, config.loss_vocab_size or spec.vocab_size))


def require_window_holds(spec: Spec, count: int, key: str) -> None:
    """Checks that a chain of `count` draft tokens sees all of itself and some context within the window."""
    window = getattr(spec, "window", None)
    require(
        window is None or window > count + 1,
        f"The draft's window of {window} is too short for {key}={count}. Lower that, or raise draft.window.",
    )


def require_fits(spec: Spec, target: TargetFiles) -> None:
    config = target.config
    require(
        spec.taps[-1] <= target.layer_count,
        f"The taps {spec.taps} reach past the {target.layer_count} layers of {target.name}. "
        "Set draft.taps to at most that, or name the target that the draft was trained for.",
    )
    require(
        (spec.hidden_size, spec.target_vocab_size) == (config.hidden_size, config.vocab_size),
        f"The draft is for hidden size {spec.hidden_size} and vocabulary {spec.target_vocab_size}, but "
        f"{target.name} has {config.hidden_size} and {config.vocab_size}. Name the target it was trained for.",
    )
