"""The draft's loss, as a module that the training loop can wrap."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.block.cost import Flops, head_rows, recomputed_layers
from megatron_ext.block.head_loss import HeadLoss, Scores
from megatron_ext.block.layers import Attend, Layer
from megatron_ext.block.model import BlockDraft
from megatron_ext.block.plan import BlockBatch, Visibility, anchor_count, make_batch, step_divisor
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Objective, Outline, Seeded
from megatron_ext.drafting.spec import as_in_loss
from megatron_ext.drafting.vocabulary import draft_ids
from megatron_ext.kernels.paths import PATHS, Kernels
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.training.task import LossSums


def attention_within(visibilities: Sequence[Visibility], kernels: Kernels) -> Attend:
    spans = {visible.window: visible.spans() for visible in visibilities}
    return lambda query, context, own, window: kernels.attend(query, context, spans[window], own)


class BlockObjective(Objective):
    """`draft.loss` for each prediction, plus the cross entropy of DSpark's confidence or of DFlash 2's selector."""

    draft: BlockDraft
    fsdp_units = (Layer,)

    def __init__(self, draft: BlockDraft, frozen: EmbeddingAndHead, config: DraftConfig) -> None:
        super().__init__()
        self.draft, self.settings, self.kernels, self._frozen = draft, config, PATHS[config.kernels], frozen
        if draft.lm_head:
            draft.lm_head.requires_grad_(not config.freeze_head)
        spec, ids = draft.spec, draft.vocabulary.to(frozen.embedding.device)
        self._rows = None if draft.loss_rows is None else draft.loss_rows.to(ids.device)
        ids = self._in_loss(ids)
        self.flops, rated = Flops.of(as_in_loss(spec, config), config), bool(spec.confidence_inputs)
        teacher = frozen.head.restricted(ids) if len(ids) < spec.target_vocab_size else frozen.head
        soft = rated or config.token_loss != "hard_cross_entropy"
        self._head_loss = HeadLoss(
            config, self.kernels, teacher if soft else None, draft_ids(ids, spec), rated, spec.selector_top_k
        )

    def cost(self, length: int, supervised: int) -> float:
        blocks = anchor_count(supervised, self.settings)
        predictions, seen = blocks * self.settings.guesses, blocks * (length - supervised / 2)
        return self.flops.total(length, blocks, predictions, min(supervised, predictions), seen)

    def plan(self, step: Sequence[Outline], packs: Iterable[Sequence[Seeded]]) -> Iterator[BlockBatch]:
        spec, divisor = self.draft.spec, step_divisor(step, self.settings)
        rows = head_rows(as_in_loss(spec, self.settings), self.settings, self._frozen.embedding.device.type)
        return (make_batch(pack, divisor, spec, self.settings, rows) for pack in packs)

    def forward(self, batch: BlockBatch) -> LossSums:
        draft, kernels, depth = self.draft, self.kernels, self.settings.guesses
        context = draft.fuse(batch.target_states.aux_hidden_states, kernels)
        recomputed = recomputed_layers(draft.spec, self.settings, len(batch.anchors))
        blocks = batch.positions, batch.tokens, batch.anchors, depth, attention_within(batch.visibilities, kernels)
        states = draft(self._frozen.embedding.detach(), context, *blocks, kernels, recomputed)
        head = draft.markov_head
        markov = [head.markov_w1(batch.tokens), self._in_loss(head.markov_w2())] if head else []
        states = states.flatten(0, 1)
        selector = self._selector_operands(batch, states)
        scores = self._head_loss(batch, states, self._in_loss(draft.head_weight(self._frozen)), markov, selector)
        loss = scores.loss + self._confidence_loss(batch, states, markov, scores)
        predictions = len(scores.predictions)
        flops = self.flops.total(
            len(batch.tokens), batch.blocks, predictions, min(batch.labels, predictions), batch.seen
        )
        return LossSums(loss / batch.divisor, {"accuracy": _accuracy(scores, batch.weights)}, flops)

    def _selector_operands(self, batch: BlockBatch, states: Tensor) -> list[Tensor]:
        if not self.draft.candidate_selector:
            return []
        queries, successors = self.draft.candidate_selector(states, batch.tokens[self._followed(batch)])
        return [queries, self._in_loss(successors)]

    def _confidence_loss(
        self, batch: BlockBatch, states: Tensor, markov: Sequence[Tensor], scores: Scores
    ) -> Tensor | float:
        if not self.draft.confidence_head or scores.rates is None:
            return 0.0
        previous = F.embedding(self._followed(batch)[scores.predictions], markov[0]) if markov else None
        confidence = self.draft.confidence_head(states.index_select(0, scores.predictions), previous)
        errors = F.binary_cross_entropy_with_logits(confidence.to(scores.rates.dtype), scores.rates, reduction="none")
        return (errors * scores.weights).sum()

    def _followed(self, batch: BlockBatch) -> Tensor:
        """Returns the index of the token that each prediction follows. One past the batch's end isn't counted."""
        slots = torch.arange(self.settings.guesses, device=batch.anchors.device)
        return (batch.anchors[:, None] + slots).flatten().clamp(max=len(batch.tokens) - 1)

    def _in_loss(self, by_token: Tensor) -> Tensor:
        return by_token if self._rows is None else by_token.index_select(0, self._rows)


def _accuracy(scores: Scores, weights: Tensor) -> Tensor:
    """Returns the hits and the counted predictions, as [2, depth]. `weights` is the batch's."""
    counted = scores.weights > 0
    flags = counted.new_zeros(2, weights.numel())
    flags.index_copy_(1, scores.predictions, torch.stack([scores.hits & counted, counted]))
    return flags.view(2, *weights.shape).sum(1, dtype=torch.float64)
