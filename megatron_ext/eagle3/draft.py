"""The draft's weights, under the names that the engines load, and its forward pass as they run it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from megatron_ext.eagle3.spec import DraftSpec


class Rotary:
    """Not a module, so that casting the draft to bf16 leaves its frequencies alone."""

    def __init__(self, spec: DraftSpec) -> None:
        config = LlamaConfig(
            head_dim=spec.head_dim, max_position_embeddings=spec.max_positions, rope_parameters=dict(spec.rope)
        )
        with torch.device("cpu"):
            embedding = LlamaRotaryEmbedding(config)
        self.frequencies, self._scale = embedding.inv_freq, embedding.attention_scaling

    def __call__(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """[...] -> [..., 2, head_dim], for `rotate`."""
        angles = positions[..., None].float() * self.frequencies.to(positions.device, non_blocking=True)
        cos, sin = angles.cos() * self._scale, angles.sin() * self._scale
        return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], -2).to(dtype)


def rotate(states: Tensor, angles: Tensor) -> Tensor:
    """[..., heads, head_dim] -> the same."""
    return torch.addcmul(states * angles[..., :1, :], states.roll(states.shape[-1] // 2, -1), angles[..., 1:, :])


class _Attention(nn.Module):
    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.q_proj = nn.Linear(2 * spec.hidden_size, spec.heads * spec.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * spec.hidden_size, spec.kv_heads * spec.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * spec.hidden_size, spec.kv_heads * spec.head_dim, bias=False)
        self.o_proj = nn.Linear(spec.heads * spec.head_dim, spec.hidden_size, bias=False)


class _Mlp(nn.Module):
    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.up_proj = nn.Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.down_proj = nn.Linear(spec.intermediate_size, spec.hidden_size, bias=False)


class _Layer(nn.Module):
    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.eps)
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.eps)
        self.self_attn = _Attention(spec)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.eps)
        self.mlp = _Mlp(spec)


class Draft(nn.Module):
    """Has no embedding: it reads the target's. Training goes through `unroll`, not through `forward`."""

    vocabulary: Tensor
    """The target's id for each row of `lm_head`."""

    def __init__(self, spec: DraftSpec, vocabulary: Tensor) -> None:
        super().__init__()
        self.spec, self.rotary = spec, Rotary(spec)
        hidden = spec.hidden_size
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        self.input_norm = nn.RMSNorm(3 * hidden, spec.eps) if spec.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, spec.eps) if spec.fc_norm else nn.Identity() for _ in range(3))
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = _Layer(spec)
        self.norm = nn.RMSNorm(hidden, spec.eps)
        self.lm_head = nn.Linear(hidden, spec.vocab_size, bias=False)

    @classmethod
    def from_weights(cls, spec: DraftSpec, vocabulary: Tensor, weights: dict[str, Tensor]) -> "Draft":
        with torch.device("meta"):
            draft = cls(spec, vocabulary)
        draft.load_state_dict(weights, assign=True)
        return draft

    def fc_inputs(self, taps: Tensor) -> Tensor:
        """[..., 3 * hidden] -> the same, through whichever norms the draft has."""
        parts = self.input_norm(taps).chunk(3, -1)
        return torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)

    def forward(
        self, embeddings: Tensor, features: Tensor, positions: Tensor, visible: Tensor, cache: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the state that the head reads and the next step's feature, both [rows, new, hidden].

        `visible` is [rows, new, slots], over the slots of the transformers `cache` with the new ones added.
        """
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        normed = layer.hidden_norm(features)
        joined = torch.cat([layer.input_layernorm(embeddings), normed], -1)
        query, key, value = (
            projection(joined).unflatten(-1, (-1, self.spec.head_dim))
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        angles = self.rotary(positions, query.dtype)
        keys, values = cache.update(rotate(key, angles).transpose(1, 2), value.transpose(1, 2), 0)
        query = rotate(query, angles).transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, keys, values, visible[:, None], enable_gqa=True)
        hidden = normed if self.spec.norm_before_residual else features
        hidden = hidden + attention.o_proj(attended.transpose(1, 2).flatten(2))
        inner = layer.post_attention_layernorm(hidden)
        hidden = hidden + mlp.down_proj(F.silu(mlp.gate_proj(inner)) * mlp.up_proj(inner))
        output = self.norm(hidden)
        return output, output if self.spec.norm_output else hidden
