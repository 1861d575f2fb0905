"""The time to the acceptance length that a tuned speculators reaches in one epoch, from cached features.

The peer's rate and batch are tuned on the held-out split, as our rules were. That sweep runs its recipe in our trainer,
which is several times faster. Both sides are scored on `data.eval`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from safetensors.torch import load_file

from benchmarks.arena import contestant, corpus_case
from benchmarks.gauges import clock_for, spread
from benchmarks.workload import PLAIN_DRAFT, Point, Workload, open_workload
from megatron_ext.eagle3.spec import Eagle3Spec, paper_taps

_PEER_RECIPE = [
    *PLAIN_DRAFT,
    *("draft.freeze_head=true", "draft.norm_output=true", "draft.depth=3", "draft.depth_decay=1"),
    *("optimizer.muon_momentum=0.95", "optimizer.muon_steps=5", "optimizer.weight_decay=0.1"),
    "optimizer.muon_balance=0",
]
"""speculators' defaults. It gets our rules' vocabulary and MLP, so that both drafts cost the same to serve."""
_FRACTIONS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 3, 1 / 2, 1)


@dataclass(frozen=True, eq=False)
class Race:
    """A race against speculators' own trainer, or with the `peer` "ours", against its recipe in our trainer."""

    overrides: list[str]
    peer: str
    rates: Sequence[float]
    batches: Sequence[int]
    """The tokens of one step, prompts included."""
    seeds: int
    scratch: Path

    def run(self) -> None:
        rate = max(self.rates, key=lambda rate: self.train_peer(rate, self.batches[0], 0, "ours")[1])
        batch = max(self.batches, key=lambda batch: self.train_peer(rate, batch, 0, "ours")[1])
        times, tokens = [], []
        for seed in range(self.seeds):
            theirs, _, goal = self.train_peer(rate, batch, seed, self.peer)
            ours = self.train_ours(goal, seed)
            times.append(theirs.seconds / ours.seconds if ours else math.nan)
            tokens.append(theirs.tokens / ours.tokens if ours else math.nan)
        print(f"We reach that acceptance {spread(times)} times sooner, on {spread(tokens)} times fewer tokens.")

    @functools.cache  # noqa: B019
    def train_peer(self, rate: float, batch: int, seed: int, trainer: str) -> tuple[Point, float, float]:
        """Returns the peer's run, and its acceptance on the held-out split and on `data.eval`."""
        with self._workload(seed) as workload:
            taps = paper_taps(workload.session.files.layer_count)
            size = max(round(batch / workload.corpus.lengths.mean()), 1)
        settings = [f"draft.taps={taps}", f"optimizer.lr={rate}"]
        with self._workload(seed, 1, *_PEER_RECIPE, *settings, f"train.global_batch_size={size}") as workload:
            if trainer == "ours":
                point = workload.train(None, _clock(workload))
            else:
                point = self._train_speculators(workload, rate, batch, seed)
            tuning, score = (workload.acceptance(point.draft, one) for one in (workload.tuning, workload.scoring))
        run = f"its recipe in {trainer}, seed {seed}, rate {rate:g}, batch {batch}"
        print(f"  {run}: {_line(point, score)}; held out {tuning:.3f}", flush=True)
        return point, tuning, score

    def train_ours(self, goal: float, seed: int) -> Point | None:
        """Returns the shortest of our whole runs, with the defaults for part of the corpus, that reaches `goal`."""
        for fraction in _FRACTIONS:
            with self._workload(seed, fraction) as workload:
                point = workload.train(None, _clock(workload))
                score = workload.acceptance(point.draft, workload.scoring)
            print(f"  our defaults, seed {seed}: {_line(point, score)}", flush=True)
            if score >= goal:
                return point
        return None

    def _workload(self, seed: int, fraction: float = 1, *settings: str) -> AbstractContextManager[Workload]:
        return open_workload([*self.overrides, "train.epochs=1", f"train.seed={seed}", *settings], None, fraction)

    def _train_speculators(self, workload: Workload, rate: float, batch: int, seed: int) -> Point:
        session, path = workload.session, self.scratch / "trained.safetensors"
        device, dtype = session.world.device, session.config.precision.dtype_name(session.world.device.type)
        workload.spec = replace(cast(Eagle3Spec, workload.spec), norm_before_fc=True, norm_before_residual=True)
        with contestant(self.peer) as peer:
            peer.load(corpus_case(self.scratch / "race", workload), device.type, session.config.draft.guesses)
            seconds, tokens = peer.call("train", rate=rate, batch=batch, dtype=dtype, seed=seed, path=path)
        draft = workload.new_draft()
        draft.load_state_dict(load_file(path))
        return Point(seconds, tokens, draft.to(device, session.embedding_and_head.embedding.dtype))


def _clock(workload: Workload) -> Callable[[], float]:
    return clock_for(workload.session.world.device.type)


def _line(point: Point, score: float) -> str:
    return f"{score:.3f} after {point.seconds:.1f} s and {point.tokens:,} tokens"
