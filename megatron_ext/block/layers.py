"""A Qwen3 decoder layer whose queries are a block's slots, and whose keys are the context's and the block's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.block.convolution import GroupedConv
from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.layers import GatedMlp
from megatron_ext.kernels.paths import Kernels
from megatron_ext.kernels.spans import Context, OwnKeys

Attend = Callable[[Tensor, Context, OwnKeys, int | None], Tensor]
"""An attention takes (queries, context keys, slot keys, window) and returns [slots, heads, head_dim]."""


@dataclass(frozen=True)
class Pass:
    """The inputs that all layers share in one forward pass, besides the states."""

    kernels: Kernels
    attend: Attend
    slots: int
    """The number of slots in each block."""
    slot_angles: Tensor
    context_angles: Tensor
    recomputes: bool = False
    """True if a layer stores only its inputs, and is recomputed in the backward pass."""


class Norm(nn.Module):
    """RMS norm, on either kernel path."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, states: Tensor, kernels: Kernels) -> Tensor:
        return kernels.rms_norm(states, self.weight, self.eps)


class _Attention(nn.Module):
    def __init__(self, spec: BlockSpec, index: int) -> None:
        super().__init__()
        self.q_proj = nn.Linear(spec.hidden_size, spec.heads * spec.head_dim, bias=False)
        self.k_proj = nn.Linear(spec.hidden_size, spec.kv_heads * spec.head_dim, bias=False)
        self.v_proj = nn.Linear(spec.hidden_size, spec.kv_heads * spec.head_dim, bias=False)
        self.o_proj = nn.Linear(spec.heads * spec.head_dim, spec.hidden_size, bias=False)
        self.q_norm, self.k_norm = Norm(spec.head_dim, spec.eps), Norm(spec.head_dim, spec.eps)
        self._head_dim, self._window, self._causal = spec.head_dim, spec.window_of(index), index in spec.causal_layers

    def forward(self, slots: Tensor, context: Tensor, run: Pass) -> Tensor:
        kernels = run.kernels
        query = kernels.rotate(self.q_norm(self._split(self.q_proj(slots)), kernels), run.slot_angles)
        shared = Context(*self._keys_and_values(context, run.context_angles, kernels))
        keys, values = self._keys_and_values(slots, run.slot_angles, kernels)
        own = OwnKeys(keys[None], values[None], run.slots, self._causal)
        return self.o_proj(run.attend(query, shared, own, self._window).flatten(1))

    def _keys_and_values(self, states: Tensor, angles: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        keys = self.k_norm(self._split(self.k_proj(states)), kernels)
        return kernels.rotate(keys, angles), self._split(self.v_proj(states))

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self._head_dim))


class Layer(nn.Module):
    """One layer. The context skips `input_layernorm`, and no layer changes it."""

    def __init__(self, spec: BlockSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec.eps)
        self.self_attn = _Attention(spec, index)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec.eps)
        self.mlp = GatedMlp(spec.hidden_size, spec.intermediate_size)
        self.attention_conv = GroupedConv(spec) if spec.conv_kernel_size else None
        self.mlp_conv = GroupedConv(spec) if spec.conv_kernel_size else None

    def forward(self, slots: Tensor, context: Tensor, run: Pass) -> Tensor:
        """Returns the new slots, [slots, hidden]. The context is [tokens, hidden]."""
        if run.recomputes:
            return checkpoint(self._run, slots, context, run, use_reentrant=False, preserve_rng_state=False)
        return self._run(slots, context, run)

    def _run(self, slots: Tensor, context: Tensor, run: Pass) -> Tensor:
        kernels, norm = run.kernels, self.post_attention_layernorm
        attention = partial(self.self_attn, context=context, run=run)
        attended = _through(self.attention_conv, attention, self.input_layernorm(slots, kernels), run.slots)
        inner, slots = kernels.add_rms_norm(attended, slots, norm.weight, norm.eps)
        return slots + _through(self.mlp_conv, partial(self._mlp, kernels=kernels), inner, run.slots)

    def _mlp(self, states: Tensor, kernels: Kernels) -> Tensor:
        return self.mlp.down_proj(kernels.swiglu(self.mlp.gate_proj(states), self.mlp.up_proj(states)))


def _through(conv: GroupedConv | None, sublayer: Callable[[Tensor], Tensor], states: Tensor, slots: int) -> Tensor:
    return conv(sublayer, states, slots) if conv else sublayer(states)
