"""A draft's shape, and how it follows from the target's."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_ext.eagle3.config import DraftConfig
from megatron_ext.errors import require
from megatron_ext.target.files import TargetFiles

logger = logging.getLogger(__name__)

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""Those that don't change with a sequence's length, and so mean the same to us and to every engine."""


@dataclass(frozen=True)
class DraftSpec:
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
    """Indices into transformers' `hidden_states`: the inputs of these layers."""
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False

    def require_fits(self, target: TargetFiles) -> None:
        config = target.config
        require(
            self.taps[-1] < config.num_hidden_layers,
            f"The taps {self.taps} reach past the {config.num_hidden_layers} layers of {target.name}. "
            "Set draft.taps below that, or name the target that the draft was trained for.",
        )
        require(
            (self.hidden_size, self.target_vocab_size) == (config.hidden_size, config.vocab_size),
            f"The draft is for hidden size {self.hidden_size} and vocabulary {self.target_vocab_size}, but "
            f"{target.name} has {config.hidden_size} and {config.vocab_size}. Name the target it was trained for.",
        )


def default_taps(layers: int) -> list[int]:
    require(layers >= 7, f"The target has {layers} layers, and the default taps need 7. Set draft.taps=[i,j,k].")
    return [2, layers // 2, layers - 3]


def spec_for(target: TargetFiles, draft: DraftConfig) -> DraftSpec:
    """Both engines build the draft as a Llama layer, whatever the target's family."""
    config = target.config
    heads, width = config.num_attention_heads, getattr(config, "intermediate_size", None)
    require(
        config.hidden_size % heads == 0,
        f"{target.name} has {heads} heads, which don't divide its hidden size of {config.hidden_size}. "
        "transformers refuses such a Llama config, so no engine could load the draft.",
    )
    spec = DraftSpec(
        hidden_size=config.hidden_size,
        intermediate_size=draft.intermediate_size or (width if isinstance(width, int) else 4 * config.hidden_size),
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=target.head_dim,
        eps=getattr(config, "rms_norm_eps", 1e-6),
        rope=_rope(config),
        max_positions=getattr(config, "max_position_embeddings", 8192),
        target_vocab_size=config.vocab_size,
        vocab_size=min(draft.vocab_size, config.vocab_size),
        taps=list(draft.taps or default_taps(config.num_hidden_layers)),
        fc_norm=draft.fc_norm,
        norm_output=draft.norm_output,
    )
    spec.require_fits(target)
    return spec


def _rope(config: Any) -> dict[str, Any]:
    given = getattr(config, "rope_parameters", None) or {}
    given = given.get("full_attention", given)  # Gemma 3 has one for each kind of layer.
    plain = {"rope_type": "default", "rope_theta": float(given.get("rope_theta", 10_000))}
    if given.get("rope_type", "default") not in ROPE_TYPES:
        logger.info("The draft uses plain RoPE, since the target's %s changes with the length.", given["rope_type"])
        return plain
    return plain | {key: value for key, value in given.items() if key not in ("partial_rotary_factor", "type")}


def most_frequent(counts: np.ndarray, size: int) -> np.ndarray:
    """The draft's vocabulary, as rising target ids. Ties go to the lower id, so a padded tail comes last."""
    return np.sort(np.argsort(-counts, kind="stable")[:size])
