"""Prepares a rank's micro-batches ahead of the step that needs them."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatron_ext.data.corpus.order import GlobalBatch, balance_ranks, micro_batches
from megatron_ext.errors import UserError
from megatron_ext.parallel.world import World
from megatron_ext.training.task import Task

_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward and backward pass on one rank."""

    global_batch: GlobalBatch
    conversations: list[int]
    batch: Any
    last: bool
    """True for the last micro-batch of its step."""
    problem: str | None = None
    """The error that made this an empty batch in place of the real one, if any. The step is then not applied."""


def feed(
    global_batches: Iterable[GlobalBatch], task: Task, lengths: np.ndarray, capacity: int, world: World
) -> Iterator[MicroBatch]:
    """Yields this rank's micro-batches.

    Every rank computes the same assignment, and gets the same number of micro-batches, at least one for each step.
    """
    for global_batch in global_batches:
        shares = balance_ranks(global_batch.conversations, task.cost, world.size)
        packs, loaded = micro_batches(shares, lengths, capacity)[world.rank], 0
        try:
            for pack, batch in zip(packs, task.load(global_batch, packs), strict=True):
                loaded += 1
                yield MicroBatch(global_batch, pack, batch, last=loaded == len(packs))
        except UserError as error:  # The other ranks are in this step too, so it is finished before all stop.
            for number, batch in enumerate(task.load(global_batch, [[]] * (len(packs) - loaded)), loaded + 1):
                yield MicroBatch(global_batch, [], batch, last=number == len(packs), problem=str(error))
            return


def prefetched[T](items: Iterator[T], device: torch.device) -> Generator[T]:
    # A new thread starts on GPU 0, and pinning memory there would give every rank a context on it.
    with ThreadPoolExecutor(1, initializer=torch.get_device_module(device).set_device, initargs=(device,)) as pool:
        pending = deque(pool.submit(next, items, None) for _ in range(_AHEAD))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
