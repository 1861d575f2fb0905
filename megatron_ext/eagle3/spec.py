"""A draft's shape, and how it follows from the target's."""

import math
from dataclasses import dataclass
from typing import Any

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.layers import rope_like
from megatron_ext.drafting.spec import require_fits
from megatron_ext.errors import require
from megatron_ext.target.files import TargetFiles

TAP_COUNT = 3


@dataclass(frozen=True)
class Eagle3Spec:
    """The shape of an EAGLE-3 draft."""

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
    """The auxiliary hidden states, as indices into transformers' `hidden_states`: the inputs of these layers."""
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False


def default_taps(layers: int) -> list[int]:
    require(layers >= 7, f"The target has {layers} layers, and the default taps need 7. Set draft.taps=[i,j,k].")
    return [2, layers // 2, layers - 3]


def spec_for(target: TargetFiles, draft: DraftConfig) -> Eagle3Spec:
    """The engines build the draft as a Llama layer, whatever the target's family."""
    config = target.config
    (heads, kv_heads), width = _heads(config), getattr(config, "intermediate_size", None)
    require(
        draft.taps is None or len(draft.taps) == TAP_COUNT,
        f"draft.taps={draft.taps} must be {TAP_COUNT} layer numbers for EAGLE-3, such as [2,16,29].",
    )
    spec = Eagle3Spec(
        hidden_size=config.hidden_size,
        intermediate_size=draft.intermediate_size or (width if isinstance(width, int) else 4 * config.hidden_size),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=target.head_dim,
        eps=getattr(config, "rms_norm_eps", 1e-6),
        rope=rope_like(config),
        max_positions=getattr(config, "max_position_embeddings", 8192),
        target_vocab_size=config.vocab_size,
        vocab_size=min(draft.vocab_size, config.vocab_size),
        taps=list(draft.taps or default_taps(config.num_hidden_layers)),
        fc_norm=draft.fc_norm,
        norm_output=draft.norm_output,
    )
    require_fits(spec, target)
    return spec


def _heads(config: Any) -> tuple[int, int]:
    """The target's numbers of query and key-value heads, or the nearest below that a Llama config allows.

    Its heads must divide the hidden size. The draft's also split over any number of GPUs that the target does.
    """
    hidden, most = config.hidden_size, config.num_attention_heads
    step = math.gcd(hidden, most)
    heads = next(count for count in range(most, 0, -step) if hidden % count == 0)
    return heads, math.gcd(heads, getattr(config, "num_key_value_heads", None) or most)
