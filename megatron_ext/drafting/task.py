"""Training a draft of any method from any source of features, as the loop sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.order import GlobalBatch
from megatron_ext.drafting.protocols import Objective, Seeded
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
        example = self.corpus[conversation]
        sizes = len(example.tokens), int(np.count_nonzero(example.mask))
        return self.objective.cost(*sizes) + self.features.cost(*sizes)

    def load(self, global_batch: GlobalBatch, packs: Sequence[Sequence[int]]) -> Iterator[Batch]:
        def seeded(conversations: Sequence[int]) -> list[Seeded]:
            return [Seeded(self.corpus[index], (self.seed, global_batch.step, index)) for index in conversations]

        planned = self.objective.plan(seeded(global_batch.conversations), map(seeded, packs))
        for pack, batch in zip(packs, planned, strict=True):
            batch = replace(batch, features=self.features.fetch(pack))
            yield batch.map(lambda tensor: tensor.pin_memory()) if self.device.type == "cuda" else batch

    def to_device(self, batch: Batch) -> Batch:
        return batch.to(self.device)

    def run_target(self, batch: Batch) -> tuple[Batch, float]:
        return self.features.finish(batch)
