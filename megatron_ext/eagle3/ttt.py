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
from megatron_ext.drafting.layers import rotate
from megatron_ext.drafting.wgrad import Matrix, Weights
from megatron_ext.eagle3.attention import Context, attend, blocks_for
from megatron_ext.eagle3.plan import Chunk, plan_chunks
from megatron_ext.features.batch import Batch, lay_out

if TYPE_CHECKING:
    from megatron_ext.eagle3.model import Eagle3Draft


class Unroll:
    """The part of the unroll that all chains of a batch share: the fused features, and the depth-0 keys."""

    def __init__(self, draft: "Eagle3Draft", embedding: Tensor, batch: Batch, taps: Tensor, depth: int) -> None:
        self.spec, self.batch, self._embedding = draft.spec, batch, embedding
        self.weights = weights = Weights(draft, draft.spec.eps)
        self.dtype = weights["fc"].value.dtype
        self.angles = draft.rotary(torch.arange(max(batch.lengths) + depth, device=taps.device), self.dtype)
        halves = [_halves(weights[f"midlayer.self_attn.{name}_proj"]) for name in "qkv"]
        self.from_token, self.from_feature = zip(*halves, strict=True)

        self.features = self._fuse(taps.to(self.dtype))
        self.feature_grad = torch.zeros_like(self.features)
        tokens = self.embed(batch.tokens.roll(-1))  # No chain sees the key of a conversation's last token.
        normed = weights.norm("midlayer.hidden_norm", self.features)
        keys, values = (self.split_heads(self.from_token[i](tokens) + self.from_feature[i](normed)) for i in (1, 2))
        self._keys, self._values = rotate(keys, self.angles[batch.positions]), values
        self.context = Context(self._keys, self._values)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights.norm("midlayer.input_layernorm", F.embedding(tokens, self._embedding).to(self.dtype))

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self.spec.head_dim))

    def backward(self) -> None:
        """Call once, after every chunk's own backward pass."""
        grads = [self.feature_grad, self.context.key_grad.to(self.dtype), self.context.value_grad.to(self.dtype)]
        torch.autograd.backward([self.features, self._keys, self._values], grads)

    def _fuse(self, taps: Tensor) -> Tensor:
        if self.spec.norm_before_fc:
            taps = self.weights.norm("input_norm", taps)
        if self.spec.fc_norm:
            taps = torch.cat(
                [self.weights.norm(f"fc_norm.{i}", tap) for i, tap in enumerate(taps.chunk(len(self.spec.taps), 1))], 1
            )
        return self.weights["fc"](taps)


def _halves(matrix: Matrix) -> list[Matrix]:
    """The columns that read the embedding, and those that read the feature."""
    grads = (None, None) if matrix.grad is None else matrix.grad.chunk(2, 1)
    return [Matrix(value, grad) for value, grad in zip(matrix.value.chunk(2, 1), grads, strict=True)]


class Chains:
    """One chunk's chains, all at the same depth."""

    def __init__(self, unroll: Unroll, chunk: Chunk) -> None:
        self._unroll, self._first_anchors = unroll, chunk.anchors
        self.chunk = chunk
        """Shrinks as chains end."""
        self._depth = 0
        self._start = self._feature = unroll.features.detach()[chunk.anchors].requires_grad_(torch.is_grad_enabled())
        self._own: list[Tensor] = []
        self._blocks = list(blocks_for(chunk.segments, chunk.anchors, unroll.dtype))
        # The embedding's half of Q, K and V is the same at every depth, only shifted.
        embedded = unroll.embed(unroll.batch.tokens[chunk.labelled])
        self._from_token = [matrix(embedded) for matrix in unroll.from_token]

    def advance(self) -> Tensor:
        """Runs the next depth. Returns what the head reads: [chains, hidden]."""
        unroll, weights, spec = self._unroll, self._unroll.weights, self._unroll.spec
        places = self.chunk.offsets + self._depth
        angles = unroll.angles[unroll.batch.positions[self.chunk.anchors] + self._depth]
        normed = weights.norm("midlayer.hidden_norm", self._feature)

        def project(i: int) -> Tensor:
            return unroll.split_heads(unroll.from_feature[i](normed) + self._from_token[i].index_select(0, places))

        if self._depth:
            self._own += [rotate(project(1), angles), project(2)]
        attended = attend(rotate(project(0), angles), unroll.context, self._blocks, self._own)
        hidden = normed if spec.norm_before_residual else self._feature
        hidden = hidden + weights["midlayer.self_attn.o_proj"](attended.flatten(1))
        inner = weights.norm("midlayer.post_attention_layernorm", hidden)
        gated = F.silu(weights["midlayer.mlp.gate_proj"](inner)) * weights["midlayer.mlp.up_proj"](inner)
        hidden = hidden + weights["midlayer.mlp.down_proj"](gated)
        output = weights.norm("norm", hidden)
        self._feature = output if spec.norm_output else hidden
        self._depth += 1
        return output

    def keep(self, going: Tensor) -> bool:
        """Ends the chains where `going` is false, and says if any is left. This waits for the device."""
        chunk, on_host = self.chunk, going.cpu()
        rows = on_host.nonzero()[:, 0].to(going.device)
        counts = [int(part.sum()) for part in on_host.split([segment.rows for segment in chunk.segments])]
        segments = [
            replace(segment, rows=count) for segment, count in zip(chunk.segments, counts, strict=True) if count
        ]
        self.chunk = Chunk(chunk.anchors[rows], chunk.labelled, chunk.offsets[rows], chunk.shares[:, rows], segments)
        self._blocks = list(blocks_for(segments, self.chunk.anchors, self._unroll.dtype))
        self._feature, *self._own = (tensor.index_select(0, rows) for tensor in (self._feature, *self._own))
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
    unroll = Unroll(draft, embedding, batch, taps.to(embedding.device), depth)
    for chunk in plan_chunks([anchors], [np.ones((depth, len(anchors)))], batch.lengths, rows=2048):
        chains = Chains(unroll, chunk.to(embedding.device))
        yield torch.stack([draft.lm_head(chains.advance()) for _ in range(depth)], 1)
