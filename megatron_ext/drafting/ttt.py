"""The training-time test (TTT): a draft unrolled on its own outputs, with only the work that the loss depends on.

A chain depends on the depth-0 keys and on itself alone. So every token gets a key and a value, once, and only anchors
get a query, an MLP and a head. Their chains can then be taken a chunk at a time. A method supplies its layers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.chain_plan import Chunk, plan_chunks
from megatron_ext.drafting.layers import Rotary
from megatron_ext.drafting.uploads import upload
from megatron_ext.drafting.wgrad import Weights
from megatron_ext.features.batch import Batch, lay_out
from megatron_ext.kernels.paths import Kernels
from megatron_ext.kernels.spans import Context, OwnKeys, Spans

_CHUNK_ROWS_IN_EVALUATION = 2048


class Unroll(ABC):
    """The part of the unroll that all chains of a batch share: the last layer's input, and the depth-0 keys."""

    stream: Tensor
    """[tokens, hidden]: the last layer's input at depth 0. A subclass sets it, and calls `share` for each layer."""

    def __init__(
        self, weights: Weights, batch: Batch, rotary: Rotary, depth: int, kernels: Kernels, window: int | None = None
    ) -> None:
        self.weights, self.batch, self.kernels, self.window = weights, batch, kernels, window
        self.dtype = weights["fc"].value.dtype
        self.angles = rotary(torch.arange(max(batch.lengths) + depth, device=batch.tokens.device), self.dtype)
        self.contexts: list[Context] = []
        self._keys_and_values: list[Tensor] = []
        self._stream_grad: Tensor | None = None

    @abstractmethod
    def chains(self, chunk: Chunk) -> "Chains": ...

    def share(self, keys: Tensor, values: Tensor) -> None:
        """Adds the next layer's depth-0 keys and values, each [tokens, kv_heads, head_dim]."""
        self._keys_and_values += [keys, values]
        self.contexts.append(Context.accumulating(keys, values))

    @property
    def stream_grad(self) -> Tensor:
        """The gradient of `stream`. Each chunk writes the rows of its anchors."""
        if self._stream_grad is None:
            self._stream_grad = torch.zeros_like(self.stream)
        return self._stream_grad

    def backward(self) -> None:
        """Runs the backward pass of the shared part. Call it once, after every chunk's own backward pass."""
        grads = [grad.to(self.dtype) for context in self.contexts for grad in context.grads or ()]
        torch.autograd.backward([self.stream, *self._keys_and_values], [self.stream_grad, *grads])

    def outputs(self, anchors: np.ndarray, depth: int) -> Iterator[Tensor]:
        """Yields the head's inputs for one conversation's chains, as [chains, depth, hidden], a chunk at a time."""
        counted = np.ones((depth, len(anchors)))
        for chunk in plan_chunks([anchors], [counted], self.batch.lengths, _CHUNK_ROWS_IN_EVALUATION, self.window):
            chains = self.chains(chunk.to(self.stream.device))
            yield torch.stack([chains.advance()[0] for _ in range(depth)], 1)


class Chains(ABC):
    """One chunk's chains, all at the same depth."""

    def __init__(self, unroll: Unroll, chunk: Chunk) -> None:
        self._shared, self._first_anchors = unroll, chunk.anchors
        self.chunk = chunk
        """The chains that are still running. It shrinks as chains end."""
        self.depth = 0
        self._start = self._feature = unroll.stream.detach()[chunk.anchors].requires_grad_(torch.is_grad_enabled())
        self._own: list[list[Tensor]] = [[] for _ in unroll.contexts]
        """Each layer's keys and values from depth 1 on, both [depths, chains, kv_heads, head_dim]."""
        self._is_located = False

    @abstractmethod
    def run_layers(self, feature: Tensor, places: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the head's input and the next depth's feature. At depth 0, `feature` is the unroll's stream."""

    def advance(self) -> tuple[Tensor, Tensor]:
        """Runs the next depth. Returns the head's input, [chains, hidden], and each chain's index in `labelled`."""
        if self._shared.window or not self._is_located:
            self._locate()
        places = self.chunk.offsets + self.depth
        output, self._feature = self.run_layers(
            self._feature, places, self._shared.angles[self.depth :][self._positions]
        )
        self.depth += 1
        return output, places

    def attend(self, layer: int, query: Tensor, *key_and_value: Tensor) -> Tensor:
        """Runs one layer's attention. At depth 0 no key and value are passed, since the context already has them."""
        own = None
        if key_and_value:
            old, new = self._own[layer], [part[None] for part in key_and_value]
            self._own[layer] = keys, values = [torch.cat(pair) for pair in zip(old, new, strict=True)] if old else new
            own = OwnKeys(keys, values)
        return self._shared.kernels.attend(query, self._shared.contexts[layer], self._spans, own)

    def _locate(self) -> None:
        """Finds the depth-0 keys that each chain sees: from the conversation's or window's start up to its anchor."""
        anchors, window = self.chunk.anchors, self._shared.window
        self._positions = self._shared.batch.positions[anchors]
        earlier = self._positions.clamp(max=window - 1 - self.depth) if window else self._positions
        self._spans = Spans((anchors - earlier).int(), anchors.int(), self.chunk.segments)
        self._is_located = True

    def keep(self, going: Tensor) -> bool:
        """Ends the chains where the host tensor `going` is false. Returns whether any chain is left."""
        chunk = self.chunk
        rows = upload(going.nonzero()[:, 0], chunk.anchors.device)
        starts = np.cumsum([0, *(segment.rows for segment in chunk.segments[:-1])])
        counts = np.add.reduceat(going.numpy(), starts, dtype=np.int64).tolist()
        segments = [
            replace(segment, rows=count) for segment, count in zip(chunk.segments, counts, strict=True) if count
        ]
        self.chunk = Chunk(
            chunk.anchors[rows], chunk.labelled, chunk.offsets[rows], chunk.loss_weights[:, rows], segments
        )
        self._is_located = False
        self._feature = self._feature.index_select(0, rows)
        self._own = [[tensor.index_select(1, rows) for tensor in pair] for pair in self._own]
        return bool(segments)

    def backward(self, outputs: list[Tensor], grads: list[Tensor]) -> None:
        """Backpropagates `grads`, the loss's gradient for what `advance` returned at each depth."""
        torch.autograd.backward(outputs, grads)
        assert self._start.grad is not None
        self._shared.stream_grad.index_copy_(0, self._first_anchors, self._start.grad)


def lone_conversation(tokens: np.ndarray, device: torch.device) -> Batch:
    """Returns a batch of one conversation with no supervised tokens, for `Unroll.outputs`."""
    return lay_out([Example(tokens, np.zeros(len(tokens), bool))]).to(device)
