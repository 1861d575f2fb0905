"""The interface of a source of features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Batch, Features, lay_out


class FeatureSource(Protocol):
    """A provider of the target's hidden states. It adds them to a batch in `fetch`, or else in `finish`."""

    def cost(self, length: int, supervised: int) -> float:
        """Returns the device's FLOPs for one conversation, for balancing ranks."""

    def fetch(self, conversations: Sequence[int]) -> Features | None:
        """Does the host's work. It runs ahead of the step, in another thread."""

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        """Does the device's work, and returns its FLOPs too. Every rank calls it the same number of times."""


def read(source: FeatureSource, corpus: Corpus, conversations: Sequence[int], device: torch.device) -> Batch:
    """Returns a batch of these conversations with its features, on the device."""
    batch = replace(lay_out([corpus[index] for index in conversations]), features=source.fetch(conversations))
    return source.finish(batch.to(device))[0]


@dataclass(frozen=True)
class Sample:
    """Training conversations from all over the corpus, the same on every rank."""

    source: FeatureSource
    corpus: Corpus
    device: torch.device

    def batches(self, tokens: int) -> Iterator[Batch]:
        """Yields one conversation at a time, with its features, until there are that many tokens."""
        return (read(self.source, self.corpus, [index], self.device) for index in self._drawn(tokens))

    def examples(self, tokens: int) -> Iterator[Example]:
        """Yields conversations without features, so the target doesn't run."""
        return (self.corpus[index] for index in self._drawn(tokens))

    def _drawn(self, tokens: int) -> list[int]:
        shuffled = np.random.default_rng(0).permutation(self.corpus.trained)
        return shuffled[: self.corpus.lengths[shuffled].cumsum().searchsorted(tokens) + 1].tolist()
