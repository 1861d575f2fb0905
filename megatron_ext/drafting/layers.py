"""The parts of a decoder layer that drafts have in common."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

logger = logging.getLogger(__name__)

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""These RoPE types don't depend on a sequence's length, so they mean the same here and in every engine."""


def rope_like(target_config: Any) -> dict[str, Any]:
    """Returns the `rope_parameters` for a draft of this target."""
    given = getattr(target_config, "rope_parameters", None) or {}
    given = given.get("full_attention", given)  # Gemma 3 has one for each kind of layer.
    plain = {"rope_type": "default", "rope_theta": float(given.get("rope_theta", 10_000))}
    if given.get("rope_type", "default") not in ROPE_TYPES:
        logger.info("The draft uses plain RoPE, since the target's %s changes with the length.", given["rope_type"])
        return plain
    targets_own = ("partial_rotary_factor", "type", "mrope_section", "mrope_interleaved")  # On text, M-RoPE is RoPE.
    return plain | {key: value for key, value in given.items() if key not in targets_own}


class Rotary:
    """Computes RoPE's angles. It is not a module, so casting a draft to bf16 leaves the frequencies in fp32."""

    def __init__(self, head_dim: int, max_positions: int, rope: dict[str, Any]) -> None:
        config = LlamaConfig(head_dim=head_dim, max_position_embeddings=max_positions, rope_parameters=dict(rope))
        with torch.device("cpu"):
            embedding = LlamaRotaryEmbedding(config)
        self.frequencies, self._scale = embedding.inv_freq, embedding.attention_scaling

    def __call__(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the positions' angles as [..., 2, head_dim], for `Kernels.rotate`."""
        angles = positions[..., None].float() * self.frequencies.to(positions.device, non_blocking=True)
        cos, sin = angles.cos() * self._scale, angles.sin() * self._scale
        return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], -2).to(dtype)


class GatedMlp(nn.Module):
    """Llama's SwiGLU MLP."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))
