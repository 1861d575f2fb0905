"""Decides which conversations make up each optimizer step, and which rank takes each of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megatron_ext.errors import require


@dataclass(frozen=True)
class GlobalBatch:
    """The conversations of one optimizer step, on all ranks."""

    step: int
    """The step's number, counted from 1."""
    epoch: int
    conversations: list[int]


class Order:
    """The order of the data. A step's conversations depend on the seed and the step, never on the ranks."""

    def __init__(self, sources: np.ndarray, repeats: Sequence[float], batch_size: int, seed: int) -> None:
        """`sources[i]` is the source of conversation i, as an index into `repeats`, which holds the sources' weights.

        A conversation with a negative source is held out.
        """
        self._members = [np.flatnonzero(sources == source) for source in range(len(repeats))]
        self._draws = [round(len(members) * times) for members, times in zip(self._members, repeats, strict=True)]
        require(sum(self._draws), "The weights in data.train leave an epoch with no conversation. Raise them.")
        self._batch_size, self._seed = batch_size, seed
        self._shuffled = lru_cache(1)(self._shuffle)
        self.steps_per_epoch = math.ceil(sum(self._draws) / batch_size)

    def global_batch(self, step: int) -> GlobalBatch:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        start = index * self._batch_size
        return GlobalBatch(step, epoch, self._shuffled(epoch)[start : start + self._batch_size].tolist())

    def _shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, epoch])
        drawn = [np.resize(random.permutation(ids), n) for ids, n in zip(self._members, self._draws, strict=True)]
        return random.permutation(np.concatenate(drawn))


def balance_ranks(conversations: Sequence[int], cost: Callable[[int], float], ranks: int) -> list[list[int]]:
    """Assigns each conversation, most costly first, to the rank with the lowest load so far."""
    assignments: list[list[int]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for price, conversation in sorted(((cost(index), index) for index in conversations), reverse=True):
        rank = loads.argmin()
        assignments[rank].append(conversation)
        loads[rank] += price
    return assignments


def pack(conversations: Sequence[int], lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Packs conversations by first fit, longest first. One that is longer than `capacity` gets a pack of its own."""
    packs: list[list[int]] = []
    room: list[int] = []
    for conversation in sorted(conversations, key=lambda index: -lengths[index]):
        slot = next((slot for slot, free in enumerate(room) if free >= lengths[conversation]), len(packs))
        if slot == len(packs):
            packs.append([])
            room.append(capacity)
        packs[slot].append(conversation)
        room[slot] -= lengths[conversation]
    return packs


def micro_batches(assignments: Sequence[Sequence[int]], lengths: np.ndarray, capacity: int) -> list[list[list[int]]]:
    """Packs each rank's conversations.

    Empty packs give every rank the same count, since collectives need every rank.
    """
    packed = [pack(assignment, lengths, capacity) for assignment in assignments]
    count = max(map(len, packed))
    return [packs + [[] for _ in range(count - len(packs))] for packs in packed]
