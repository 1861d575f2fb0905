"""Training a draft of any method from any source of features, as the loop sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from megatron_ext.data.corpus.order import GlobalBatch
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.protocols import Objective, Outline, Seeded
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
            yield self._uploaded(batch) if self.device.type == "cuda" else batch

    def to_device(self, batch: Batch) -> Batch:
        if self.device.type != "cuda":
            return batch.to(self.device)
        step = torch.cuda.current_stream(self.device)

        def lend(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(step)  # Or the next upload could take its memory while the step still reads it.
            return tensor

        return batch.map(lend)

    def run_target(self, batch: Batch) -> tuple[Batch, float]:
        return self.features.finish(batch)

    def _uploaded(self, batch: Batch) -> Batch:
        """Beside the step that is running. Only this thread waits. What is pinned already is not copied on the host."""
        with torch.cuda.stream(self._uploads):
            batch = batch.map(lambda tensor: tensor.pin_memory()).to(self.device)
        self._uploads.synchronize()
        return batch

    @cached_property
    def _uploads(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)
