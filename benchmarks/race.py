"""Training time to the acceptance length that a peer reaches, from cached features.

The peer is tuned on the held-out split, as our settings were. Both are scored on `data.eval`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.arena import Remote, contestant, corpus_case
from benchmarks.gauges import spread
from benchmarks.workload import PLAIN_DRAFT, open_workload

# The peers' own kind of draft, with the vocabulary and the depth that served them best on a small corpus.
PEER_SETTINGS = [*PLAIN_DRAFT, "draft.depth=4", "draft.fc_norm=true", "draft.vocab_size=4096"]
PEER_BATCH, PEER_BATCHING = 2, "one by one"
_NARROW, _THE_TARGETS_WIDTH = ("draft.intermediate_size=512",), ("draft.intermediate_size=null",)
_TIMES_SOONER = (40, 30, 20, 15, 10, 7, 5, 3, 2, 1)


@dataclass(frozen=True)
class Race:
    """A race to the acceptance length that a peer reaches."""

    overrides: list[str]
    peer: str
    seconds: float
    rates: Sequence[float]
    seeds: int
    scratch: Path

    def run(self) -> None:
        with contestant(self.peer) as peer:
            rate, width = self._tuned(peer)
            ratios = []
            for seed in range(self.seeds):
                goal = self._train_peer(peer, rate, width, seed, scored=True)
                ratios.append(self.seconds / self._time_to(goal, seed))
        print(f"Time to the acceptance that {self.peer} has after {self.seconds:g} s: {spread(ratios)} times sooner")

    def _tuned(self, peer: Remote) -> tuple[float, Sequence[str]]:
        """Finds the peer's best learning rate with a narrow MLP, and then the better MLP width."""
        reached = {rate: self._train_peer(peer, rate, _NARROW) for rate in self.rates}
        rate = max(reached, key=reached.__getitem__)
        is_wider_better = self._train_peer(peer, rate, _THE_TARGETS_WIDTH) > reached[rate]
        return rate, _THE_TARGETS_WIDTH if is_wider_better else _NARROW

    def _train_peer(
        self, peer: Remote, rate: float, width: Sequence[str], seed: int = 0, scored: bool = False
    ) -> float:
        """A run that is not `scored` is for tuning, and a fifth as long."""
        seconds, path = self.seconds if scored else self.seconds / 5, self.scratch / "trained.safetensors"
        with open_workload([*self.overrides, *PEER_SETTINGS, *width, f"train.seed={seed}"], seconds) as workload:
            device, draft = workload.session.world.device, workload.new_draft()
            peer.load(corpus_case(self.scratch / "race", workload), device.type, workload.session.config.draft.guesses)
            settings = {"lr": rate, "batch_size": PEER_BATCH, "batching": PEER_BATCHING, "seed": seed}
            tokens = peer.call("train", budget=seconds, path=path, **settings)
            draft.load_state_dict(load_file(path))
            reached = workload.acceptance(draft.to(device), workload.scoring if scored else workload.tuning)
        run = f"seed {seed}" if scored else "tuning"
        shape = f"lr {rate:g}, MLP {workload.spec.intermediate_size}"
        print(f"  {self.peer}, {run}, {shape}: {reached:.3f} after {seconds:g} s and {tokens:,} tokens", flush=True)
        return reached

    def _time_to(self, goal: float, seed: int) -> float:
        """Returns our time to reach `goal`.

        It tries whole runs with the defaults for their budgets, the shortest first.
        """
        for seconds in (self.seconds / times for times in _TIMES_SOONER):
            with open_workload([*self.overrides, f"train.seed={seed}"], seconds) as workload:
                point = workload.train(seconds)
                reached = workload.acceptance(point.draft, workload.scoring)
            print(
                f"  ours, seed {seed}: {reached:.3f} after {point.seconds:.1f} s and {point.tokens:,} tokens",
                flush=True,
            )
            if reached >= goal:
                return point.seconds
        return math.inf
