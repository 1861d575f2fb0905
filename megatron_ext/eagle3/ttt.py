"""The training-time test (TTT): the draft unrolled on its own outputs, with only the work that the loss depends on.

A chain depends on the depth-0 keys and on itself alone. So every token gets a key and a value, once, and only anchors
get a query, an MLP and a head. Their chains can then be taken a chunk at a time. In a deeper draft, every token goes
through all the layers but the last at depth 0, since the next layer's keys come from their outputs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.wgrad import Weights
from megatron_ext.eagle3.plan import Chunk, plan_chunks
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.features.batch import Batch, lay_out
from megatron_ext.kernels.paths import TORCH, Kernels
from megatron_ext.kernels.spans import Context, OwnKeys, Spans

if TYPE_CHECKING:
    from megatron_ext.eagle3.model import Eagle3Draft


class _Layer:
    """A decoder layer's steps on either side of its attention."""

    def __init__(self, weights: Weights, name: str, spec: Eagle3Spec, kernels: Kernels) -> None:
        self._weights, self._name, self._spec, self._kernels = weights, name, spec, kernels
        self.is_first = name == spec.layer_names[0]
        qkv = weights.stacked(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.from_token, self.from_stream = qkv[:, : -spec.hidden_size], qkv[:, -spec.hidden_size :]
        """Only the first layer reads the token."""

    def enter(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """What the attention reads, and the residual."""
        normed = self._weights.norm(f"{self._name}.{'hidden_norm' if self.is_first else 'input_layernorm'}", stream)
        return normed, normed if self.is_first and self._spec.norm_before_residual else stream

    def leave(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The MLP's output and the residual, whose sum is the layer's output."""
        weights, name = self._weights, self._name
        projected = weights[f"{name}.self_attn.o_proj"](attended.flatten(1))
        inner, residual = weights.add_norm(f"{name}.post_attention_layernorm", projected, residual)
        gate, up = weights[f"{name}.mlp.gate_proj"](inner), weights[f"{name}.mlp.up_proj"](inner)
        return weights[f"{name}.mlp.down_proj"](self._kernels.swiglu(gate, up)), residual


class Unroll:
    """The part of the unroll that all chains of a batch share: the last layer's input, and the depth-0 keys."""

    def __init__(
        self, draft: "Eagle3Draft", embedding: Tensor, batch: Batch, taps: Tensor, depth: int, kernels: Kernels
    ) -> None:
        self.spec = spec = draft.spec
        self.batch, self.kernels, self._embedding = batch, kernels, embedding
        self.weights = weights = Weights(draft, spec.eps, kernels)
        self.dtype = weights["fc"].value.dtype
        self.angles = draft.rotary(torch.arange(max(batch.lengths) + depth, device=taps.device), self.dtype)
        self.layers = [_Layer(weights, name, spec, kernels) for name in spec.layer_names]
        self.query_width = spec.heads * spec.head_dim

        self.stream = self._fuse(taps.to(self.dtype))
        self._keys_and_values: list[Tensor] = []
        self.contexts: list[Context] = []
        causal = Spans.causal(batch.lengths, taps.device, spec.window) if spec.layers > 1 else None
        for layer in self.layers:
            self._read(layer, None if layer is self.layers[-1] else causal)
        self.stream_grad = torch.zeros_like(self.stream)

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
        self._keys_and_values += [keys, values]
        self.contexts.append(Context.accumulating(keys, values))
        if spans:
            attended = kernels.attend(kernels.rotate(query, angles), Context(keys, values), spans, None)
            self.stream = torch.add(*layer.leave(attended, residual))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights.norm("midlayer.input_layernorm", F.embedding(tokens, self._embedding).to(self.dtype))

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self.spec.head_dim))

    def backward(self) -> None:
        """Call once, after every chunk's own backward pass."""
        grads = [grad.to(self.dtype) for context in self.contexts for grad in context.grads or ()]
        torch.autograd.backward([self.stream, *self._keys_and_values], [self.stream_grad, *grads])

    def _fuse(self, taps: Tensor) -> Tensor:
        if self.spec.norm_before_fc:
            taps = self.weights.norm("input_norm", taps)
        if self.spec.fc_norm:
            taps = torch.cat(
                [self.weights.norm(f"fc_norm.{i}", tap) for i, tap in enumerate(taps.chunk(len(self.spec.taps), 1))], 1
            )
        return self.weights["fc"](taps)


class Chains:
    """One chunk's chains, all at the same depth."""

    def __init__(self, unroll: Unroll, chunk: Chunk) -> None:
        self._unroll, self._first_anchors = unroll, chunk.anchors
        self.chunk = chunk
        """Shrinks as chains end."""
        self._depth = 0
        self._start = self._feature = unroll.stream.detach()[chunk.anchors].requires_grad_(torch.is_grad_enabled())
        self._own: list[list[Tensor]] = [[] for _ in unroll.layers]
        """From depth 1 on, each layer's own keys and values, both [depths, chains, kv_heads, head_dim]."""
        self._locate()
        # The embedding's half of Q, K and V is the same at every depth, only shifted.
        self._from_token = unroll.layers[0].from_token(unroll.embed(unroll.batch.tokens[chunk.labelled]))

    def advance(self) -> tuple[Tensor, Tensor]:
        """Runs the next depth. Returns what the head reads, [chains, hidden], and each chain's place in `labelled`."""
        unroll, last = self._unroll, self._unroll.spec.layers - 1
        places, stream = self.chunk.offsets + self._depth, self._feature
        if unroll.spec.window:
            self._locate()
        for index in range(0 if self._depth else last, last + 1):
            normed, residual = unroll.layers[index].enter(stream)
            down, residual = unroll.layers[index].leave(self._attend(index, normed, places), residual)
            stream = down + residual if index < last else stream
        output, hidden = unroll.weights.add_norm("norm", down, residual)
        self._feature = output if unroll.spec.norm_output else hidden
        self._depth += 1
        return output, places

    def _attend(self, index: int, normed: Tensor, places: Tensor) -> Tensor:
        unroll, kernels, spec = self._unroll, self._unroll.kernels, self._unroll.spec
        angles = unroll.angles[self._depth :][self._positions]
        wanted = slice(None if self._depth else unroll.query_width)  # At depth 0 a chain's key is in the context.
        projected = unroll.layers[index].from_stream[wanted](normed)
        if index == 0:
            projected = projected + self._from_token[:, wanted].index_select(0, places)
        query, own = unroll.split_heads(projected), None
        if self._depth:
            query, key, value = query.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
            old, new = self._own[index], [kernels.rotate(key, angles)[None], value[None]]
            self._own[index] = keys, values = [torch.cat(pair) for pair in zip(old, new, strict=True)] if old else new
            own = OwnKeys(keys, values)
        return kernels.attend(kernels.rotate(query, angles), unroll.contexts[index], self._spans, own)

    def _locate(self) -> None:
        """A chain sees the depth-0 keys up to its anchor, from its conversation's start or from its window's."""
        anchors, window = self.chunk.anchors, self._unroll.spec.window
        self._positions = self._unroll.batch.positions[anchors]
        earlier = self._positions.clamp(max=window - 1 - self._depth) if window else self._positions
        self._spans = Spans((anchors - earlier).int(), anchors.int(), self.chunk.segments)

    def keep(self, going: Tensor) -> bool:
        """Ends the chains where `going` is false, and says if any is left. This waits for the device."""
        chunk, on_host = self.chunk, going.cpu()
        rows = on_host.nonzero()[:, 0].to(going.device)
        counts = [int(part.sum()) for part in on_host.split([segment.rows for segment in chunk.segments])]
        segments = [
            replace(segment, rows=count) for segment, count in zip(chunk.segments, counts, strict=True) if count
        ]
        self.chunk = Chunk(
            chunk.anchors[rows], chunk.labelled, chunk.offsets[rows], chunk.loss_weights[:, rows], segments
        )
        self._locate()
        self._feature = self._feature.index_select(0, rows)
        self._own = [[tensor.index_select(1, rows) for tensor in pair] for pair in self._own]
        return bool(segments)

    def backward(self, outputs: list[Tensor], grads: list[Tensor]) -> None:
        """Takes what `advance` returned at each depth, and the loss's gradient for it."""
        torch.autograd.backward(outputs, grads)
        assert self._start.grad is not None
        self._unroll.stream_grad.index_copy_(0, self._first_anchors, self._start.grad)


@torch.no_grad()
def unrolled_logits(
    draft: "Eagle3Draft", embedding: Tensor, tokens: np.ndarray, taps: Tensor, anchors: np.ndarray, depth: int
) -> Iterator[Tensor]:
    """The logits of one conversation's chains, as [chains, depth, draft vocabulary], a chunk at a time."""
    batch = lay_out([Example(tokens, np.zeros(len(tokens), bool))]).to(embedding.device)
    unroll = Unroll(draft, embedding, batch, taps.to(embedding.device), depth, TORCH)
    for chunk in plan_chunks([anchors], [np.ones((depth, len(anchors)))], batch.lengths, 2048, draft.spec.window):
        chains = Chains(unroll, chunk.to(embedding.device))
        yield torch.stack([draft.lm_head(chains.advance()[0]) for _ in range(depth)], 1)
