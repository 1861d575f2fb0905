"""The loss of an autoregressive draft, as a module that the training loop can wrap."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from megatron_ext.drafting.chain_plan import ChainBatch, Chunk, counted, plan_chunks
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.prefix_weights import prefix_weights, smoothed_chances
from megatron_ext.drafting.protocols import Drafter, Objective, Outline, Seeded
from megatron_ext.drafting.ttt import Unroll
from megatron_ext.drafting.vocabulary import draft_ids
from megatron_ext.drafting.wgrad import Matrix
from megatron_ext.features.batch import lay_out
from megatron_ext.kernels.paths import PATHS
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.training.task import LossSums


class ChainFlops(Protocol):
    """The FLOPs of a draft's forward and backward pass."""

    @property
    def per_label(self) -> float:
        """The FLOPs that are spent once on each labelled token, however many depths reach it."""

    def context(self, length: int) -> float:
        """Returns the FLOPs of the work that all the chains of one conversation share."""

    def depth(self, depth: int, rows: float, scores: float) -> float:
        """Returns the FLOPs of `rows` chains at one depth. `scores` counts the pairs of a query and a depth-0 key."""


def depth_weights(masks: Sequence[np.ndarray], config: DraftConfig) -> np.ndarray:
    """Returns one row's loss weight at each depth: the depth's share, divided by the step's supervised tokens there."""
    loss_weights = config.depth_decay ** np.arange(config.guesses)
    counts = np.sum([counted(mask, config.guesses).sum(1) for mask in masks], axis=0)
    return loss_weights / loss_weights.sum() / np.maximum(counts, 1)


def make_batch(
    pack: Sequence[Seeded], loss_weights: np.ndarray, config: DraftConfig, window: int | None = None
) -> ChainBatch:
    """Lays out a pack of conversations and plans its chains.

    `loss_weights` is the step's `depth_weights`. Each conversation's seed decides which anchors are sampled.
    """
    anchors, row_loss_weights = [], []
    for example, seed in pack:
        counts = counted(example.mask, config.guesses)
        starts = counts.any(0) if config.chain_top_k is None else counts[0]
        if config.anchor_fraction < 1:
            starts = starts & (np.random.default_rng(seed).random(len(starts)) < config.anchor_fraction)
        anchors.append(np.flatnonzero(starts))
        row_loss_weights.append(counts[:, starts] * loss_weights[:, None] / config.anchor_fraction)
    batch = lay_out([example for example, _ in pack])
    return ChainBatch(
        **vars(batch), chunks=plan_chunks(anchors, row_loss_weights, batch.lengths, config.chunk_rows, window)
    )


class ChainObjective(Objective):
    """The loss of the training-time test.

    Its forward pass also runs the backward pass, one chunk at a time. `loss.backward()` then only passes the finished
    gradients to the parameters.
    """

    runs_own_backward = True

    def __init__(self, draft: Drafter, frozen: EmbeddingAndHead, config: DraftConfig, flops: ChainFlops) -> None:
        super().__init__()
        self.draft, self.settings, self.kernels, self.flops = draft, config, PATHS[config.kernels], flops
        ids, self._rows = draft.vocabulary.to(frozen.embedding.device), draft.loss_rows
        if self._rows is not None:
            self._rows = self._rows.to(ids.device)
            ids = ids[self._rows]
        is_targets_own = draft.lm_head is None and self._rows is None
        self.embedding = frozen.embedding.detach()
        self.teacher = frozen.head if is_targets_own else frozen.head.restricted(ids)
        self._draft_id = draft_ids(ids, draft.spec)

    @abstractmethod
    def unroll(self, batch: ChainBatch) -> Unroll: ...

    def _head(self, unroll: Unroll) -> Matrix:
        """Returns the rows of the head that the loss is computed over."""
        if self.draft.lm_head is None:
            return Matrix(self.teacher.weight.to(unroll.dtype), None)
        head = unroll.weights["lm_head"]
        return head if self._rows is None else Matrix(head.value[self._rows], None)

    def cost(self, length: int, supervised: int) -> float:
        config, flops, labels = self.settings, self.flops, supervised
        depths = config.guesses if config.chain_top_k is None else (config.guesses + 1) / 2
        rows = labels * depths * config.anchor_fraction
        return flops.context(length) + labels * flops.per_label + flops.depth(1, rows, rows * (length - labels / 2))

    def plan(self, step: Sequence[Outline], packs: Iterable[Sequence[Seeded]]) -> Iterator[ChainBatch]:
        loss_weights = depth_weights([mask for mask, _ in step], self.settings)
        window = getattr(self.draft.spec, "window", None)
        return (make_batch(pack, loss_weights, self.settings, window) for pack in packs)

    def forward(self, batch: ChainBatch, loss_scale: Tensor | float = 1.0) -> LossSums:
        """Computes the loss and its gradient. The gradient is multiplied by `loss_scale`, and the loss is not."""
        unroll = self.unroll(batch)
        totals = torch.zeros(3, self.settings.guesses, dtype=torch.float64, device=batch.tokens.device)
        flops = sum(map(self.flops.context, batch.lengths))
        head = self._head(unroll)
        for chunk in batch.chunks:
            flops += self._train_chunk(unroll, head, chunk, loss_scale, totals)
        unroll.backward()
        return LossSums(unroll.weights.attach(totals[0].sum().float()), {"accuracy": totals[1:]}, flops)

    def _train_chunk(
        self, unroll: Unroll, head: Matrix, chunk: Chunk, loss_scale: Tensor | float, totals: Tensor
    ) -> float:
        """Adds each depth's loss, hits and counted rows to `totals`. Returns the FLOPs."""
        settings, features = self.settings, unroll.batch.target_states
        soft = settings.token_loss != "hard_cross_entropy"
        teacher = self.teacher.logits(features.final[chunk.labelled]).softmax(-1) if soft else None
        wanted = self._draft_id[features.top[chunk.labelled]]
        chains = unroll.chains(chunk)
        outputs, grads, scored, flops = [], [], [], len(chunk.labelled) * self.flops.per_label
        waiting, chances = [], []
        for depth in range(settings.guesses):
            (output, places), loss_weights = chains.advance(), chains.chunk.loss_weights[depth]
            scores = sum(s.rows * (s.stop - s.start - (s.rows - 1) / 2) for s in chains.chunk.segments)
            flops += self.flops.depth(depth, len(places), scores)
            ends_early = settings.chain_top_k is not None and depth + 1 < settings.guesses
            with torch.no_grad():
                logits, top_k = output @ head.value.T, settings.chain_top_k or 1
                rates = torch.empty_like(loss_weights) if settings.loss == "dpal" else None
                losses, hit, near = self.kernels.score(
                    settings.token_loss, logits, teacher, wanted, places, top_k, rates
                )
                # The host sync comes before the head's backward pass, which keeps the device busy while the host ends
                # chains.
                going = (near & (chains.chunk.loss_weights[depth + 1] > 0)).cpu() if ends_early else None
                if settings.weighs_prefixes:
                    waiting.append(logits)
                    chances.append(smoothed_chances(settings.loss, losses, rates, wanted[places] >= 0))
                else:
                    grads.append(head.backward(output, logits, loss_weights * loss_scale))
                del logits
            outputs.append(output)
            scored.append((losses, hit, loss_weights))
            if going is not None and not chains.keep(going):
                break
        if waiting:
            weights = chunk.loss_weights * prefix_weights(torch.stack(chances, 1), chunk.loss_weights.T > 0).T
            scored = [(losses, hit, own) for (losses, hit, _), own in zip(scored, weights, strict=True)]
            with torch.no_grad():
                grads = list(map(head.backward, outputs, waiting, weights * loss_scale))
            waiting.clear()
        totals[:, : len(scored)].add_(_sums_by_depth(scored))
        chains.backward(outputs, grads)
        return flops


def _sums_by_depth(scored: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """Sums each depth's (losses, hits, loss_weights) into [3, depths]: its loss, its hits and its counted rows."""
    losses, hit, loss_weights = map(torch.cat, zip(*scored, strict=True))
    rows = torch.stack([losses * loss_weights, hit & (loss_weights > 0), loss_weights > 0])
    return torch.stack([part.sum(1) for part in rows.split([len(depth[0]) for depth in scored], 1)], 1)
