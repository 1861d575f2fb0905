"""What training needs from a source of features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Batch, Features, lay_out


class FeatureSource(Protocol):
    """A provider of the target's hidden states. It adds them to a batch in `fetch`, or else in `finish`."""

    def cost(self, length: int, supervised: int) -> float:
        """The device's FLOPs for one conversation, for balancing ranks."""

    def fetch(self, conversations: Sequence[int]) -> Features | None:
        """The host's work. It runs ahead of the step, in another thread."""

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        """The device's work, and its FLOPs. Every rank calls it the same number of times."""


def read(source: FeatureSource, corpus: Corpus, conversations: Sequence[int], device: torch.device) -> Batch:
    """With its features, on the device."""
    batch = replace(lay_out([corpus[index] for index in conversations]), features=source.fetch(conversations))
    return source.finish(batch.to(device))[0]


def sample(source: FeatureSource, corpus: Corpus, device: torch.device, tokens: int) -> Iterator[Batch]:
    """Conversations from all over the corpus, one a batch, until there are that many tokens. The same on every rank."""
    for index in np.random.default_rng(0).permutation(len(corpus)).tolist():
        yield (batch := read(source, corpus, [index], device))
        if (tokens := tokens - len(batch.tokens)) <= 0:
            return
