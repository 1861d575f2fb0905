"""The loss of a batch's predictions, with the gradients of all that the logits come from, so that none is kept.

The teacher's distribution and the Markov bias depend only on the token before a prediction. So both are worked out
once for each token, and not once for each of the blocks that reach it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.block.plan import BlockBatch, HeadChunk
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.wgrad import Matrix, hand_over
from megatron_ext.kernels.paths import Kernels
from megatron_ext.target.embedding_and_head import Head


class Scores(NamedTuple):
    """All but the first are [anchors, depth]."""

    loss: Tensor
    """The weighted sum."""
    weights: Tensor
    """The batch's, less those of the chains that `draft.chain_top_k` ended."""
    hits: Tensor
    rates: Tensor | None
    """The chance that a sampled guess would stand."""


@dataclass(frozen=True)
class HeadLoss:
    """The head's loss, a chunk of logits at a time."""

    config: DraftConfig
    kernels: Kernels
    teacher: Head | None
    """None if neither the loss nor the rates need it."""
    draft_ids: Tensor
    gives_rates: bool

    def __call__(self, batch: BlockBatch, states: Tensor, head: Tensor, markov: Sequence[Tensor]) -> Scores:
        """`states` is [anchors, depth, hidden]. `markov` is empty, or each token's embedding and the output matrix."""
        inputs = [states, head, *markov]
        operands = [Matrix(tensor.detach(), _buffer_for(tensor)) for tensor in inputs]
        weights = batch.weights.clone()
        rates = torch.empty_like(weights) if self.gives_rates else None
        with torch.no_grad():
            parts = [self._chunk(batch, chunk, operands, weights, rates) for chunk in batch.chunks]
        losses, hits = (torch.cat(part).view_as(weights) for part in zip(*parts, strict=True))
        trained = [(tensor, one.grad) for tensor, one in zip(inputs, operands, strict=True) if one.grad is not None]
        loss = hand_over((losses * weights).sum(), *map(list, zip(*trained, strict=True)))
        return Scores(loss, weights, hits, rates)

    def _chunk(
        self, batch: BlockBatch, chunk: HeadChunk, operands: Sequence[Matrix], weights: Tensor, rates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Gives the chunk's losses and hits. Adds to the operands' gradients, and settles its `weights` and `rates`."""
        all_states, head, *markov = operands
        states, weights = all_states[chunk.blocks], weights[chunk.blocks]
        rows, top_k = states.value.flatten(0, 1).to(head.value.dtype), self.config.chain_top_k
        if markov:
            previous = markov[0].value[chunk.labelled]
            bias = (previous @ markov[1].value.T).to(rows.dtype)
            logits = bias.index_select(0, chunk.places).addmm_(rows, head.value.T)
        else:
            logits = rows @ head.value.T
        teacher = self.teacher and self.teacher.logits(batch.target_states.final[chunk.labelled]).softmax(-1)
        wanted = self.draft_ids[batch.tokens[(chunk.labelled + 1).clamp(max=len(batch.tokens) - 1)]]
        filled = None if rates is None else rates[chunk.blocks].view(-1)
        losses, hit, near = self.kernels.score(
            self.config.loss, logits, teacher, wanted, chunk.places, top_k or 1, filled
        )
        if top_k:
            weights *= F.pad(near.view_as(weights)[:, :-1].cumprod(1), (1, 0), value=1)

        grad = logits.mul_(weights.view(-1, 1))  # No weight is tiny until it meets the step's divisor, in fp32.
        assert states.grad is not None
        states.grad.copy_((grad @ head.value).view_as(states.grad))
        head.accumulate(grad, rows)
        if markov:
            bias_grad = bias.zero_().index_add_(0, chunk.places, grad).to(previous.dtype)
            markov[1].accumulate(bias_grad, previous)
            assert markov[0].grad is not None
            markov[0].grad.index_add_(0, chunk.labelled, (bias_grad @ markov[1].value).to(markov[0].grad.dtype))
        return losses, hit


def _buffer_for(tensor: Tensor) -> Tensor | None:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return torch.zeros_like(tensor, dtype=wide, memory_format=torch.contiguous_format) if tensor.requires_grad else None
