"""Presents any drafting method and any source of features to the training loop as one task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from megatron_ext.data.corpus.order import GlobalBatch
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.protocols import Objective, Outline, Seeded
from megatron_ext.drafting.uploads import stage
from megatron_ext.features.batch import Batch
from megatron_ext.features.source import FeatureSource


@dataclass(frozen=True)
class DraftingTask:
    """The `Task` that joins a method's batches with their features."""

    objective: Objective
    corpus: Corpus
    features: FeatureSource
    device: torch.device
    seed: int

    def cost(self, conversation: int) -> float:
        sizes = int(self.corpus.lengths[conversation]), int(self.corpus.supervised[conversation])
        return self.objective.cost(*sizes) + self.features.cost(*sizes)

    def load(self, global_batch: GlobalBatch, packs: Sequence[Sequence[int]]) -> Iterator[Batch]:
        seeds = {index: (self.seed, global_batch.step, index) for index in global_batch.conversations}
        step = [Outline(self.corpus.mask(index), seeds[index]) for index in global_batch.conversations]
        planned = self.objective.plan(step, ([Seeded(self.corpus[i], seeds[i]) for i in pack] for pack in packs))
        for pack, batch in zip(packs, planned, strict=True):
            batch = replace(batch, features=self.features.fetch(pack))
            yield batch.map(partial(stage, device=self.device)) if self.device.type == "cuda" else batch

    def to_device(self, batch: Batch) -> Batch:
        return batch.to(self.device)

    def run_target(self, batch: Batch) -> tuple[Batch, float]:
        return self.features.finish(batch)
