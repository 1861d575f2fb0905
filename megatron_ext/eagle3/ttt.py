"""EAGLE-3's layers in the training-time test.

In a deeper draft, every token goes through all the layers but the last at depth 0, since the next layer's keys come
from their outputs.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.drafting import ttt
from megatron_ext.drafting.chain_plan import Chunk
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.wgrad import Weights
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.features.batch import Batch
from megatron_ext.kernels.paths import Kernels
from megatron_ext.kernels.spans import Context, Spans


class _Layer:
    """A decoder layer's steps on either side of its attention."""

    def __init__(self, weights: Weights, name: str, spec: Eagle3Spec, kernels: Kernels) -> None:
        self._weights, self._name, self._spec, self._kernels = weights, name, spec, kernels
        self.is_first = name == spec.layer_names[0]
        qkv = weights.stacked(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.from_token, self.from_stream = qkv[:, : -spec.hidden_size], qkv[:, -spec.hidden_size :]
        """The token's and the stream's columns of Q, K and V. Only the first layer reads the token."""

    def enter(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the attention's input and the residual."""
        normed = self._weights.norm(f"{self._name}.{'hidden_norm' if self.is_first else 'input_layernorm'}", stream)
        return normed, normed if self.is_first and self._spec.norm_before_residual else stream

    def leave(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the MLP's output and the residual, whose sum is the layer's output."""
        weights, name = self._weights, self._name
        projected = weights[f"{name}.self_attn.o_proj"](attended.flatten(1))
        inner, residual = weights.add_norm(f"{name}.post_attention_layernorm", projected, residual)
        gate, up = weights[f"{name}.mlp.gate_proj"](inner), weights[f"{name}.mlp.up_proj"](inner)
        return weights[f"{name}.mlp.down_proj"](self._kernels.swiglu(gate, up)), residual


class Unroll(ttt.Unroll):
    """The shared part of the unroll: the fused hidden states, and each layer's keys and values for every token."""

    def __init__(
        self,
        draft: Drafter,
        embedding: Tensor,
        batch: Batch,
        aux_hidden_states: Tensor,
        depth: int,
        kernels: Kernels,
    ) -> None:
        self.spec = spec = cast(Eagle3Spec, draft.spec)
        super().__init__(Weights(draft, spec.eps, kernels), batch, draft.rotary, depth, kernels, spec.window)
        self._embedding = embedding
        self.layers = [_Layer(self.weights, name, spec, kernels) for name in spec.layer_names]
        self.query_width = spec.heads * spec.head_dim

        self.stream = self._fuse(aux_hidden_states.to(self.dtype))
        causal = Spans.causal(batch.lengths, aux_hidden_states.device, spec.window) if spec.layers > 1 else None
        for layer in self.layers:
            self._read(layer, None if layer is self.layers[-1] else causal)

    def chains(self, chunk: Chunk) -> "Chains":
        return Chains(self, chunk)

    def _read(self, layer: _Layer, spans: Spans | None) -> None:
        """Adds the layer's keys and values for every token. Given `spans`, it moves `stream` past the layer too."""
        (normed, residual), kernels, kv_heads = layer.enter(self.stream), self.kernels, self.spec.kv_heads
        wanted, angles = slice(0 if spans else self.query_width, None), self.angles[self.batch.positions]
        projected = layer.from_stream[wanted](normed)
        if layer.is_first:  # No chain sees the key of a conversation's last token.
            projected = layer.from_token[wanted](self.embed(self.batch.tokens.roll(-1))) + projected
        heads = self.split_heads(projected)
        query, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        keys, values = kernels.rotate(keys, angles), values.contiguous()
        self.share(keys, values)
        if spans:
            attended = kernels.attend(kernels.rotate(query, angles), Context(keys, values), spans, None)
            self.stream = torch.add(*layer.leave(attended, residual))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights.norm("midlayer.input_layernorm", F.embedding(tokens, self._embedding).to(self.dtype))

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self.spec.head_dim))

    def _fuse(self, aux_hidden_states: Tensor) -> Tensor:
        if self.spec.norm_before_fc:
            aux_hidden_states = self.weights.norm("input_norm", aux_hidden_states)
        if self.spec.fc_norm:
            parts = aux_hidden_states.chunk(len(self.spec.taps), 1)
            aux_hidden_states = torch.cat([self.weights.norm(f"fc_norm.{i}", part) for i, part in enumerate(parts)], 1)
        return self.weights["fc"](aux_hidden_states)


class Chains(ttt.Chains):
    """EAGLE-3's chains. At depth 0 they go through the last layer only."""

    def __init__(self, unroll: Unroll, chunk: Chunk) -> None:
        super().__init__(unroll, chunk)
        self._unroll = unroll
        # The embedding's half of Q, K and V is the same at every depth, only shifted.
        self._from_token = unroll.layers[0].from_token(unroll.embed(unroll.batch.tokens[chunk.labelled]))

    def run_layers(self, feature: Tensor, places: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        unroll, last, stream = self._unroll, self._unroll.spec.layers - 1, feature
        for index in range(0 if self.depth else last, last + 1):
            normed, residual = unroll.layers[index].enter(stream)
            down, residual = unroll.layers[index].leave(self._attended(index, normed, places, angles), residual)
            stream = down + residual if index < last else stream
        output, hidden = unroll.weights.add_norm("norm", down, residual)
        return output, output if unroll.spec.norm_output else hidden

    def _attended(self, index: int, normed: Tensor, places: Tensor, angles: Tensor) -> Tensor:
        unroll, rotate, spec = self._unroll, self._unroll.kernels.rotate, self._unroll.spec
        wanted = slice(None if self.depth else unroll.query_width)  # At depth 0 a chain's key is in the context.
        projected = unroll.layers[index].from_stream[wanted](normed)
        if index == 0:
            projected = projected + self._from_token[:, wanted].index_select(0, places)
        heads = unroll.split_heads(projected)
        if not self.depth:
            return self.attend(index, rotate(heads, angles))
        query, key, value = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        return self.attend(index, rotate(query, angles), rotate(key, angles), value)
