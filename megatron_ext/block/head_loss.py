"""Computes the loss of a batch's predictions together with its gradients, so that no logits are kept.

Only predictions that count in the loss go through the head, forward or backward. With `draft.chain_top_k` the head
takes one slot of every block at a time, and a block drops out at its first miss. Without it the host knows all the
predictions beforehand. The teacher's distribution and the Markov bias are then computed once for each token, however
many blocks reach it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.block.plan import BlockBatch, HeadChunk
from megatron_ext.block.selector import Candidates
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.prefix_weights import prefix_weights, smoothed_chances
from megatron_ext.drafting.uploads import upload
from megatron_ext.drafting.wgrad import Matrix, hand_over
from megatron_ext.kernels.paths import Kernels
from megatron_ext.target.embedding_and_head import Head


class Scores(NamedTuple):
    """The weighted sum of the losses, and the results for each prediction that went through the head."""

    loss: Tensor
    predictions: Tensor
    """Indices into the flattened [anchors, depth]."""
    weights: Tensor
    hits: Tensor
    rates: Tensor | None
    """The probability that a sampled draft token would be accepted."""


class _Scored(NamedTuple):
    predictions: Tensor
    weights: Tensor
    losses: Tensor
    hits: Tensor
    near: Tensor
    rates: Tensor


class _Operands(NamedTuple):
    states: Matrix
    head: Matrix
    markov: Sequence[Matrix]
    selector: Sequence[Matrix]


@dataclass(frozen=True)
class HeadLoss:
    """The head's loss, a chunk of logits at a time."""

    config: DraftConfig
    kernels: Kernels
    teacher: Head | None
    """The target's head, or None if neither the loss nor the acceptance rates need it."""
    draft_ids: Tensor
    gives_rates: bool
    selector_top_k: int

    def __call__(
        self, batch: BlockBatch, states: Tensor, head: Tensor, markov: Sequence[Tensor], selector: Sequence[Tensor]
    ) -> Scores:
        """Scores `states`, [anchors x depth, hidden].

        `markov` is empty, or holds each token's Markov embedding and the Markov output matrix.
        `selector` is empty, or holds each prediction's query and the successors' codes.
        """
        inputs, markov_end = [states, head, *markov, *selector], 2 + len(markov)
        operands = [Matrix(tensor.detach(), _buffer_for(tensor)) for tensor in inputs]
        wanted = self.draft_ids[batch.tokens.roll(-1)]
        named = _Operands(operands[0], operands[1], operands[2:markov_end], operands[markov_end:])
        score = partial(self._score, batch, wanted, named)
        with torch.no_grad():
            parts = _until_each_miss(batch, score) if self.config.chain_top_k else map(score, batch.chunks)
            scored = _Scored(*map(torch.cat, zip(*parts, strict=True)))
        trained = [(tensor, one.grad) for tensor, one in zip(inputs, operands, strict=True) if one.grad is not None]
        loss = hand_over((scored.losses * scored.weights).sum(), *map(list, zip(*trained, strict=True)))
        return Scores(loss, scored.predictions, scored.weights, scored.hits, scored.rates if self.gives_rates else None)

    def _score(self, batch: BlockBatch, wanted: Tensor, operands: _Operands, chunk: HeadChunk) -> _Scored:
        """Runs the chunk forward and backward, and adds to the operands' gradients."""
        states, head, markov, selector = operands
        rows, weights = states.value[chunk.predictions].to(head.value.dtype), batch.weights.view(-1)[chunk.predictions]
        teacher = self.teacher and self.teacher.logits(batch.target_states.final[chunk.labelled]).softmax(-1)
        logits = _bias(markov, chunk).to(rows.dtype).addmm_(rows, head.value.T) if markov else rows @ head.value.T
        candidates = self._candidates(batch, selector, chunk, logits) if selector else None
        config, rates, tokens = self.config, torch.empty_like(weights), wanted[chunk.labelled]
        filled = rates if self.gives_rates or config.loss == "dpal" else None
        losses, hits, near = self.kernels.score(
            config.token_loss, logits, teacher, tokens, chunk.places, config.chain_top_k or 1, filled
        )
        del teacher
        if config.weighs_prefixes:
            chances = smoothed_chances(config.loss, losses, rates, tokens[chunk.places] >= 0)
            weights = weights * _prefix_weights(batch, chunk.predictions, chances)
        if candidates:
            assert selector[0].grad is not None
            hits, near = candidates.placed(tokens[chunk.places], config.chain_top_k or 1)
            selector_losses, query_grad = candidates.backward(logits, weights)
            selector[0].grad.index_copy_(0, chunk.predictions, query_grad)
            losses = losses + selector_losses

        assert states.grad is not None
        states.grad.index_copy_(0, chunk.predictions, head.backward(rows, logits, weights).to(states.grad.dtype))
        if markov:
            _bias_backward(markov, chunk, logits, weights)
        return _Scored(chunk.predictions, weights, losses, hits, near, rates)

    def _candidates(
        self, batch: BlockBatch, selector: Sequence[Matrix], chunk: HeadChunk, logits: Tensor
    ) -> Candidates:
        """The selector learns the target's most likely token, as in speculators."""
        (queries, successors), labels = selector, self.draft_ids[batch.target_states.top[chunk.labelled[chunk.places]]]
        return Candidates(logits, labels, queries.value[chunk.predictions], successors, self.selector_top_k)


def _until_each_miss(batch: BlockBatch, score: Callable[[HeadChunk], _Scored]) -> Iterator[_Scored]:
    """Scores each slot of the blocks that reach it. There is one host sync between two slots."""
    device, depth = batch.anchors.device, batch.weights.shape[1]
    blocks = numbers = torch.arange(len(batch.anchors), device=device)
    for slot in range(depth):
        count, near = math.ceil(len(blocks) / batch.head_rows), []
        predictions, labelled = blocks * depth + slot, batch.anchors[blocks] + slot
        for chunk_predictions, chunk_labelled in zip(
            predictions.tensor_split(count), labelled.tensor_split(count), strict=True
        ):
            scored = score(HeadChunk(chunk_predictions, chunk_labelled, numbers[: len(chunk_predictions)]))
            near.append(scored.near)
            yield scored
        if slot + 1 == depth:
            return
        going = (torch.cat(near) & (batch.weights[blocks, slot + 1] > 0)).cpu()
        if not going.any():
            return
        blocks = blocks[upload(going.nonzero()[:, 0], device)]


def _prefix_weights(batch: BlockBatch, predictions: Tensor, chances: Tensor) -> Tensor:
    """Returns the prefix weights of these predictions, which are whole blocks."""
    in_blocks = torch.ones_like(batch.weights, dtype=chances.dtype)
    in_blocks.view(-1).index_copy_(0, predictions, chances)
    return prefix_weights(in_blocks, batch.weights > 0).take(predictions)


def _bias(markov: Sequence[Matrix], chunk: HeadChunk) -> Tensor:
    """Returns the Markov bias of each prediction, [predictions, vocabulary]."""
    embeddings, output = markov
    bias = embeddings.value[chunk.labelled] @ output.value.T
    return bias if chunk.firsts is None else bias.index_select(0, chunk.places)


def _bias_backward(markov: Sequence[Matrix], chunk: HeadChunk, logit_grad: Tensor, weights: Tensor) -> None:
    embeddings, output = markov
    previous = embeddings.value[chunk.labelled]
    # One pass weights each prediction's gradient, and sums those that follow the same token.
    if chunk.firsts is not None:
        rows = torch.arange(len(logit_grad), device=logit_grad.device)
        logit_grad = F.embedding_bag(
            rows, logit_grad, chunk.firsts, mode="sum", per_sample_weights=weights.to(logit_grad.dtype)
        )
        weights = weights.new_ones(len(previous))
    grad = output.backward(previous, logit_grad.to(previous.dtype), weights)
    assert embeddings.grad is not None
    embeddings.grad.index_add_(0, chunk.labelled, grad.to(embeddings.grad.dtype))


def _buffer_for(tensor: Tensor) -> Tensor | None:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return torch.zeros_like(tensor, dtype=wide, memory_format=torch.contiguous_format) if tensor.requires_grad else None
