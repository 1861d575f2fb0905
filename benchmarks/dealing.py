"""How idle the ranks are in generation, with answers of uneven length: `python -m benchmarks.dealing`.

The ranks, their dealing, their votes and the requests' loop are real. The devices are simulated: an answer is a sleep.
"""

import asyncio
import itertools
import multiprocessing
import socket
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import Mock

import numpy as np

from megatron_ext import api
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.generation.dialogue import Dialogue, Reply
from megatron_ext.generation.limits import Window
from megatron_ext.generation.server import RemoteModel
from megatron_ext.parallel.world import World, join_world
from megatron_ext.run.session import Session
from megatron_ext.slurm.environment import Placement

RANKS, PROMPTS, SLOTS, BATCH = 4, 10_000, 16, 64
LENGTHS = np.random.default_rng(0).lognormal(5.3, 0.8, PROMPTS).clip(1, 1024)
"""The lengths of the answers. The median is 200 tokens."""
SECONDS_PER_TOKEN = 1e-3
"""This is about 20 times a GPU's speed, which magnifies every delay on the host. Run it on a quiet machine."""
SLOWNESS = (1.0, 1.0, 1.0, 1.1)
"""The relative slowness of each rank's device."""
ANSWER = Reply({"role": "assistant", "content": "."}, cut_off=False)


class Engine(RemoteModel):
    """A simulated engine with `SLOTS` sequences. It counts as busy in proportion to how many are filled."""

    def __init__(self, config: Any, slowness: float) -> None:
        limits, config = Mock(request=lambda *_: []), replace(config, server="http://127.0.0.1")
        super().__init__("", Mock(), Mock(), limits, config, Window(SLOTS, SLOTS, SLOTS, 1), False, False)
        self.busy_s, self._slowness = 0.0, slowness

    async def _reply(self, dialogue: Dialogue, prompt: list[int]) -> Reply:
        seconds = LENGTHS[dialogue.index] * SECONDS_PER_TOKEN * self._slowness
        self.busy_s += seconds / SLOTS
        await asyncio.sleep(seconds)
        return ANSWER


class Decoder:
    """A simulated decoder that fills each of its `BATCH` slots as it falls free.

    It is busy while any slot is filled.
    """

    def __init__(self, _: Any, slowness: float) -> None:
        self.busy_s, self._slowness = 0.0, slowness

    def finish(self, batches: Iterable[list[Dialogue]], poll: Callable[[], None]) -> Generator[Dialogue]:
        waiting, ends, step = itertools.chain.from_iterable(batches), dict[Dialogue, int](), 0
        while True:
            ends |= {one: step + int(LENGTHS[one.index]) for one in itertools.islice(waiting, BATCH - len(ends))}
            if not ends:
                return
            first = min(ends, key=ends.__getitem__)
            seconds, step = (ends[first] - step) * SECONDS_PER_TOKEN * self._slowness, ends.pop(first)
            self.busy_s += seconds
            time.sleep(seconds)
            poll()
            yield first


def idle_share(world: World, served: bool, dealt: bool, in_step: bool) -> float:
    keys = ["target.name=none", f"generate.batch_size={BATCH}", *(["engine.python=none"] if served else [])]
    session = Session(api.load_config(keys), world, ExitStack())
    model = (Engine if served else Decoder)(session.config.generate, SLOWNESS[world.rank])
    mine = session.backend.writer.my_batches(np.arange(PROMPTS), np.zeros(PROMPTS))
    if not dealt:
        mine = list(np.arange(PROMPTS)[world.rank :: world.size, None])
    asked = Conversation(messages=[{"role": "user", "content": "?"}])
    batches = ([Dialogue(index, 0, asked) for index in batch.tolist()] for batch in mine)
    started = time.monotonic()
    with world.together(in_step) as poll:
        for _ in model.finish(batches, poll):
            if served and in_step:
                poll()
    return 1 - float(np.mean(world.gather(model.busy_s))) / (time.monotonic() - started)


def run_rank(rank: int, port: int) -> None:
    config = api.load_config(["parallel.device=cpu"]).parallel
    ways = {"ours": (True, False), "fixed shares": (False, False), "fixed shares, waiting at each vote": (False, True)}
    with join_world(Placement(rank=rank, size=RANKS, address="127.0.0.1", port=port), config) as world:
        for name, way in ways.items():
            for served in (True, False):
                idle = idle_share(world, served, *way)
                if world.leads:
                    print(f"{'engines' if served else 'local decoders':<16}{name:<38}{idle:6.1%} idle", flush=True)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with multiprocessing.get_context("fork").Pool(RANKS) as pool:
        pool.starmap(run_rank, [(rank, port) for rank in range(RANKS)], chunksize=1)


if __name__ == "__main__":
    main()
