"""Fills the feature cache's shards from any source, in bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Features
from megatron_ext.features.cache import FeatureCache
from megatron_ext.features.captured import Captured
from megatron_ext.features.source import FeatureSource
from megatron_ext.target.embedding_and_head import Head


@runtime_checkable
class Sharing(Protocol):
    """A source that can compute only the tokens that conversations own, without the prefixes that they borrow."""

    def can_share(self, conversations: Sequence[int]) -> bool: ...

    def owned(self, conversations: Sequence[int]) -> Features: ...


@dataclass(frozen=True)
class Filler:
    """Computes and writes shards.

    A source that isn't `Sharing` gives whole conversations. Those are read about `most_tokens` at a time, and their
    shared prefixes are then cut off.
    """

    cache: FeatureCache
    corpus: Corpus
    captured: Captured
    head: Head
    target: FeatureSource | None
    most_tokens: int

    def calls(self, shard: int) -> int:
        """Returns how many calls of the target the shard needs."""
        return len(self._groups(self.cache.conversations(shard)))

    def fill(self, shard: int | None, calls: int, heartbeat: Callable[[], None]) -> None:
        """Writes the shard, making at least `calls` calls even with no shard: a sharded target needs every rank."""
        groups = [] if shard is None else self._groups(self.cache.conversations(shard))
        parts = []
        for group in groups + [[] for _ in range(calls - len(groups))]:
            if part := self._owned(group):
                parts.append(part.map(torch.Tensor.cpu))
            heartbeat()
        if shard is not None:
            self.cache.write(shard, parts[0] if len(parts) == 1 else Features.joined(parts))

    def _sharing(self, conversations: Sequence[int]) -> Sharing | None:
        has_use = conversations and self.cache.prefixes.shared.any() and not self.captured.folder.exists()
        if has_use and isinstance(self.target, Sharing) and self.target.can_share(conversations):
            return self.target
        return None

    def _groups(self, conversations: list[int]) -> list[list[int]]:
        if self._sharing(conversations):
            return [conversations]
        groups: list[list[int]] = []
        room = 0
        for index in conversations:
            if self.corpus.lengths[index] > room:
                groups.append([])
                room = self.most_tokens
            groups[-1].append(index)
            room -= self.corpus.lengths[index]
        return groups

    def _owned(self, conversations: Sequence[int]) -> Features | None:
        if sharing := self._sharing(conversations):
            return sharing.owned(conversations)
        whole = self.captured.features(self.corpus, conversations, self.head, self.target)
        shared = self.cache.prefixes.shared
        if whole is None or not shared[conversations].any():
            return whole
        is_owned = np.concatenate([np.arange(self.corpus.lengths[index]) >= shared[index] for index in conversations])
        return whole.map(lambda tensor: tensor[torch.from_numpy(is_owned)])
