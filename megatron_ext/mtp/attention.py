"""Each family's attention for the training-time test, which computes keys and values separately from queries."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.drafting.wgrad import Weights
from megatron_ext.kernels.paths import Kernels
from megatron_ext.mtp.spec import MtpSpec

_NAME = "layer.self_attn"


class Attention(ABC):
    """One layer's attention. States are [rows, hidden]. Queries, keys and values are [rows, heads, head_dim]."""

    def __init__(self, module: Any, weights: Weights, spec: MtpSpec, kernels: Kernels) -> None:
        """`module` is transformers' attention module. It shows which projections and norms the family has."""
        self._module, self._weights, self._spec, self._kernels = module, weights, spec, kernels

    @abstractmethod
    def query(self, states: Tensor, angles: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the query, and the gate for `output` if the family has one."""

    @abstractmethod
    def key_and_value(self, states: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]: ...

    def output(self, attended: Tensor, gate: Tensor | None) -> Tensor:
        return self._project("o_proj", (attended if gate is None else attended * gate.sigmoid()).flatten(1))

    def _project(self, name: str, states: Tensor) -> Tensor:
        projected = self._weights[f"{_NAME}.{name}"](states)
        if getattr(self._module, name).bias is None:
            return projected
        return projected + self._weights[f"{_NAME}.{name}.bias"].value.to(projected.dtype)

    def _norm(self, name: str, states: Tensor) -> Tensor:
        return self._weights.norm(f"{_NAME}.{name}", states) if hasattr(self._module, name) else states


class GroupedAttention(Attention):
    """Qwen's and GLM's attention, with norms on each head's query and key, and RoPE on their first channels."""

    def query(self, states: Tensor, angles: Tensor) -> tuple[Tensor, Tensor | None]:
        query, gate = self._project("q_proj", states).unflatten(1, (self._spec.heads, -1)), None
        if self._spec.family.is_qwen:
            query, gate = query.chunk(2, -1)
        return self._rotate(self._norm("q_norm", query), angles), gate

    def key_and_value(self, states: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        shape = self._spec.kv_heads, self._spec.head_dim
        key, value = (self._project(name, states).unflatten(1, shape) for name in ("k_proj", "v_proj"))
        return self._rotate(self._norm("k_norm", key), angles), value

    def _rotate(self, heads: Tensor, angles: Tensor) -> Tensor:
        rotated, plain = heads.tensor_split([angles.shape[-1]], -1)
        return torch.cat([self._kernels.rotate(rotated, angles), plain], -1)


class LatentAttention(Attention):
    """DeepSeek's latent attention, expanded to a key and a value for each head.

    Queries, keys and values are padded with zeros to one width, as the kernels require.
    """

    def query(self, states: Tensor, angles: Tensor) -> tuple[Tensor, None]:
        config = self._spec.layer_config
        if config.q_lora_rank is None:
            query = self._project("q_proj", states)
        else:
            query = self._project("q_b_proj", self._norm("q_a_layernorm", self._project("q_a_proj", states)))
        plain, rotated = query.unflatten(1, (self._spec.heads, -1)).tensor_split([config.qk_nope_head_dim], -1)
        beyond_the_kernels_scale = self._module.scaling * self._spec.head_dim**0.5
        return self._padded(torch.cat([plain, self._rotate(rotated, angles)], -1) * beyond_the_kernels_scale), None

    def key_and_value(self, states: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        config, heads = self._spec.layer_config, self._spec.heads
        latent, shared = self._project("kv_a_proj_with_mqa", states).tensor_split([config.kv_lora_rank], -1)
        expanded = self._project("kv_b_proj", self._norm("kv_a_layernorm", latent)).unflatten(1, (heads, -1))
        plain, value = expanded.tensor_split([config.qk_nope_head_dim], -1)
        rotated = self._rotate(shared[:, None], angles).expand(-1, heads, -1)
        return self._padded(torch.cat([plain, rotated], -1)), self._padded(value)

    def output(self, attended: Tensor, gate: Tensor | None) -> Tensor:
        return super().output(attended[..., : self._spec.layer_config.v_head_dim], gate)

    def _rotate(self, heads: Tensor, angles: Tensor) -> Tensor:
        """Applies RoPE. DeepSeek pairs neighbouring channels and the kernels pair two halves, so it reorders first."""
        return self._kernels.rotate(heads.unflatten(-1, (-1, 2)).mT.flatten(-2), angles)

    def _padded(self, heads: Tensor) -> Tensor:
        lacking = self._spec.head_dim - heads.shape[-1]
        return F.pad(heads, (0, lacking)) if lacking else heads.contiguous()
