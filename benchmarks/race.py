"""Training time to the acceptance length that a peer reaches, from cached features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.arena import Remote, contestant, corpus_case
from benchmarks.gauges import spread
from benchmarks.workload import Workload, open_workload
from megatron_ext.eagle3.model import Eagle3Draft

# The peers' own kind of draft, with the depth and vocabulary that served them best on a small corpus.
PEER_SETTINGS = ["draft.vocab_size=4096", "draft.depth=4", "draft.norm_output=false", "draft.intermediate_size=null"]
PEER_SETTINGS += ["draft.fc_norm=true", "draft.head_init=target", "draft.attention_init=random"]
PEER_BATCH, PEER_BATCHING = 2, "one by one"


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
            rate = self._tuned_rate(peer)
            ratios = []
            for seed in range(self.seeds):
                goal = self._train_peer(peer, rate, self.seconds, seed)
                ratios.append(self.seconds / self._time_to(goal, seed))
        print(f"Time to the acceptance that {self.peer} has after {self.seconds:g} s: {spread(ratios)} times sooner")

    def _tuned_rate(self, peer: Remote) -> float:
        if len(self.rates) == 1:
            return self.rates[0]
        return max(self.rates, key=lambda rate: self._train_peer(peer, rate, self.seconds / 5, seed=0))

    def _train_peer(self, peer: Remote, rate: float, seconds: float, seed: int) -> float:
        with open_workload([*self.overrides, *PEER_SETTINGS, f"train.seed={seed}"]) as workload:
            device, path = workload.session.world.device, self.scratch / "trained.safetensors"
            peer.load(corpus_case(self.scratch / "race", workload), device.type, workload.session.config.draft.depth)
            settings = {"lr": rate, "batch_size": PEER_BATCH, "batching": PEER_BATCHING, "seed": seed}
            tokens = peer.call("train", budget=seconds, path=path, **settings)
            reached = _acceptance(workload, path)
        print(
            f"  {self.peer}, seed {seed}, lr {rate:g}: {reached:.3f} after {seconds:g} s and {tokens:,} tokens",
            flush=True,
        )
        return reached

    def _time_to(self, goal: float, seed: int) -> float:
        """A schedule a fifth of the peer's, then longer ones if need be. The first look at the goal counts."""
        for share in (0.2, 0.3, 0.5, 1.0):
            with open_workload([*self.overrides, f"train.seed={seed}"]) as workload:
                for point in workload.train_for(share * self.seconds, looks=6):
                    if point.acceptance[3] >= goal:
                        after = f"{point.seconds:.0f} s of {share * self.seconds:.0f} and {point.tokens:,} tokens"
                        print(f"  ours, seed {seed}: {point.acceptance[3]:.3f} after {after}")
                        return point.seconds
        return math.inf


def _acceptance(workload: Workload, path: Path) -> float:
    draft = Eagle3Draft.from_weights(workload.spec, workload.new_draft().vocabulary, load_file(path))
    return workload.acceptance(draft.to(workload.session.world.device))[3]
