"""The training-time test (TTT): the draft unrolled on its own outputs, with only the work that the loss depends on.

A chain depends on the depth-0 keys and on itself alone. So every token gets a key and a value, once, and only anchors
get a query, an MLP and a head. Their chains can then be taken a chunk at a time.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.data.templating import Example
from megatron_ext.drafting.wgrad import Weights
from megatron_ext.eagle3.plan import Chunk, plan_chunks
from megatron_ext.features.batch import Batch, lay_out
from megatron_ext.kernels.paths import TORCH, Kernels
from megatron_ext.kernels.spans import Context, OwnKeys, Spans

if TYPE_CHECKING:
    from megatron_ext.eagle3.model import Eagle3Draft


class Unroll:
    """The part of the unroll that all chains of a batch share: the fused features, and the depth-0 keys."""

    def __init__(
        self, draft: "Eagle3Draft", embedding: Tensor, batch: Batch, taps: Tensor, depth: int, kernels: Kernels
    ) -> None:
        self.spec, self.batch, self.kernels, self._embedding = draft.spec, batch, kernels, embedding
        self.weights = weights = Weights(draft, draft.spec.eps, kernels)
        self.dtype = weights["fc"].value.dtype
        self.angles = draft.rotary(torch.arange(max(batch.lengths) + depth, device=taps.device), self.dtype)
        qkv, hidden = weights.stacked(*(f"midlayer.self_attn.{name}_proj" for name in "qkv")), self.spec.hidden_size
        self.from_token, self.from_feature = qkv[:, :hidden], qkv[:, hidden:]
        self.query_width = self.spec.heads * self.spec.head_dim

        self.features = self._fuse(taps.to(self.dtype))
        self.feature_grad = torch.zeros_like(self.features)
        tokens = self.embed(batch.tokens.roll(-1))  # No chain sees the key of a conversation's last token.
        normed, kv = weights.norm("midlayer.hidden_norm", self.features), slice(self.query_width, None)
        keys, values = self.split_heads(self.from_token[kv](tokens) + self.from_feature[kv](normed)).chunk(2, 1)
        self._keys, self._values = kernels.rotate(keys, self.angles[batch.positions]), values.contiguous()
        self.context = Context.accumulating(self._keys, self._values)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights.norm("midlayer.input_layernorm", F.embedding(tokens, self._embedding).to(self.dtype))

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self.spec.head_dim))

    def backward(self) -> None:
        """Call once, after every chunk's own backward pass."""
        assert self.context.grads is not None
        grads = [self.feature_grad, *(grad.to(self.dtype) for grad in self.context.grads)]
        torch.autograd.backward([self.features, self._keys, self._values], grads)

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
        self._start = self._feature = unroll.features.detach()[chunk.anchors].requires_grad_(torch.is_grad_enabled())
        self._own: list[Tensor] = []
        """From depth 1 on, the chains' own keys and values, each [depths, chains, kv_heads, head_dim]."""
        self._locate()
        # The embedding's half of Q, K and V is the same at every depth, only shifted.
        self._from_token = unroll.from_token(unroll.embed(unroll.batch.tokens[chunk.labelled]))

    def advance(self) -> tuple[Tensor, Tensor]:
        """Runs the next depth. Returns what the head reads, [chains, hidden], and each chain's place in `labelled`."""
        weights, spec = self._unroll.weights, self._unroll.spec
        places = self.chunk.offsets + self._depth
        normed = weights.norm("midlayer.hidden_norm", self._feature)
        attended = weights["midlayer.self_attn.o_proj"](self._attend(normed, places).flatten(1))
        residual = normed if spec.norm_before_residual else self._feature
        inner, hidden = weights.add_norm("midlayer.post_attention_layernorm", attended, residual)
        gate, up = weights["midlayer.mlp.gate_proj"](inner), weights["midlayer.mlp.up_proj"](inner)
        down = weights["midlayer.mlp.down_proj"](self._unroll.kernels.swiglu(gate, up))
        output, hidden = weights.add_norm("norm", down, hidden)
        self._feature = output if spec.norm_output else hidden
        self._depth += 1
        return output, places

    def _attend(self, normed: Tensor, places: Tensor) -> Tensor:
        unroll, kernels, spec = self._unroll, self._unroll.kernels, self._unroll.spec
        angles = unroll.angles[self._depth :][self._positions]
        wanted = slice(None if self._depth else unroll.query_width)  # At depth 0 a chain's key is in the context.
        projected = unroll.from_feature[wanted](normed) + self._from_token[:, wanted].index_select(0, places)
        query, own = unroll.split_heads(projected), None
        if self._depth:
            query, key, value = query.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
            new = kernels.rotate(key, angles)[None], value[None]
            self._own = [torch.cat(pair) for pair in zip(self._own, new, strict=True)] if self._own else list(new)
            own = OwnKeys(self._own[0], self._own[1])
        return kernels.attend(kernels.rotate(query, angles), unroll.context, self._spans, own)

    def _locate(self) -> None:
        """A chain sees the depth-0 keys from its conversation's start to its anchor."""
        anchors = self.chunk.anchors
        self._positions = self._unroll.batch.positions[anchors]
        self._spans = Spans((anchors - self._positions).int(), anchors.int(), self.chunk.segments)

    def keep(self, going: Tensor) -> bool:
        """Ends the chains where `going` is false, and says if any is left. This waits for the device."""
        chunk, on_host = self.chunk, going.cpu()
        rows = on_host.nonzero()[:, 0].to(going.device)
        counts = [int(part.sum()) for part in on_host.split([segment.rows for segment in chunk.segments])]
        segments = [
            replace(segment, rows=count) for segment, count in zip(chunk.segments, counts, strict=True) if count
        ]
        self.chunk = Chunk(chunk.anchors[rows], chunk.labelled, chunk.offsets[rows], chunk.shares[:, rows], segments)
        self._locate()
        self._feature = self._feature.index_select(0, rows)
        self._own = [tensor.index_select(1, rows) for tensor in self._own]
        return bool(segments)

    def backward(self, outputs: list[Tensor], grads: list[Tensor]) -> None:
        """Takes what `advance` returned at each depth, and the loss's gradient for it."""
        torch.autograd.backward(outputs, grads)
        assert self._start.grad is not None
        self._unroll.feature_grad.index_copy_(0, self._first_anchors, self._start.grad)


@torch.no_grad()
def unrolled_logits(
    draft: "Eagle3Draft", embedding: Tensor, tokens: np.ndarray, taps: Tensor, anchors: np.ndarray, depth: int
) -> Iterator[Tensor]:
    """The logits of one conversation's chains, as [chains, depth, draft vocabulary], a chunk at a time."""
    batch = lay_out([Example(tokens, np.zeros(len(tokens), bool))]).to(embedding.device)
    unroll = Unroll(draft, embedding, batch, taps.to(embedding.device), depth, TORCH)
    for chunk in plan_chunks([anchors], [np.ones((depth, len(anchors)))], batch.lengths, rows=2048):
        chains = Chains(unroll, chunk.to(embedding.device))
        yield torch.stack([draft.lm_head(chains.advance()[0]) for _ in range(depth)], 1)
