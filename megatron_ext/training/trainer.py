"""One optimizer step, and the state that a checkpoint holds."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.data.corpus.order import GlobalBatch
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.errors import UserError
from megatron_ext.monitoring.progress import progress
from megatron_ext.monitoring.straggler import StragglerDetector
from megatron_ext.parallel.updater import Update, Updater
from megatron_ext.parallel.world import SharedError
from megatron_ext.training.checkpoint import Checkpoint
from megatron_ext.training.feed import MicroBatch
from megatron_ext.training.task import LossSums, Task

logger = logging.getLogger(__name__)


class Starved(SharedError):
    """No rank applied the step, because one of them couldn't load its share of the data."""


@dataclass
class Position:
    """A run's progress, as its checkpoints store it."""

    step: int = 0
    """The number of steps done. Together with the seed, this gives the position in the data."""
    skipped: int = 0
    idle: int = 0
    """The number of steps that were applied with a gradient of zero."""
    overflowed: int = 0
    """The number of skipped steps in which fp16's loss scale was still falling."""
    suspects: list[list[int]] = field(default_factory=list)
    """The conversations that may have caused each of the latest consecutive non-finite steps."""
    scores: list[float] = field(default_factory=list)
    """The best evaluation score so far, followed by the scores since then."""
    scored_by: str = ""
    last_step: int | None = None
    """The planned last step, for a run with a time limit."""

    def require_trained(self, checkpoint: Path) -> None:
        """Refuses a run that learnt nothing, or nothing from most of its data."""
        wasted = self.skipped + self.idle
        if wasted < self.step and 2 * (wasted - self.overflowed) <= self.step:
            return
        if self.idle > self.skipped:
            cause = f"{self.idle} had a gradient of zero"
            fix = (
                "Either its weights blew up, or the answers end before their second token, where a draft's predictions "
                "begin. Lower optimizer.lr, or train on longer answers"
            )
        else:
            cause = f"{self.skipped} were skipped as not finite"
            fix = "Lower optimizer.lr, or widen precision or target.dtype"
        raise UserError(
            f"Of the {self.step} steps up to {checkpoint}, {cause}, so its draft is untrained and was not exported. "
            f"{fix}, in a new output_dir."
        )

    def note_score(self, score: float | None, scored_by: str) -> None:
        if score is not None:
            is_best = scored_by != self.scored_by or not self.scores or score > self.scores[0]
            self.scores, self.scored_by = [score] if is_best else [*self.scores, score], scored_by

    def stalls(self, scored_by: str) -> int:
        """Returns the number of evaluations since the best one."""
        return len(self.scores[1:]) if scored_by == self.scored_by else 0


@dataclass(frozen=True)
class Step:
    """The results of one optimizer step."""

    global_batch: GlobalBatch
    tokens: int
    """The number of supervised tokens on all ranks."""
    all_tokens: int
    sums: list[LossSums]
    update: Update


class Trainer:
    """A model, its data and its optimizer, which can take one step at a time."""

    def __init__(
        self, updater: Updater, task: Task, corpus: Corpus, detector: StragglerDetector, max_skipped: int
    ) -> None:
        self.updater, self.task, self.corpus, self.detector = updater, task, corpus, detector
        self.position = Position()
        self._max_skipped = max_skipped
        # The draft is timed inside the wrapper, because the wrapper's gathers and reductions are waiting and not work.
        timing = ExitStack()
        updater.model.register_forward_pre_hook(lambda *_: timing.enter_context(detector.section("draft")))
        updater.model.register_forward_hook(lambda *_: timing.close(), prepend=True)
        updater.around_backward = lambda: detector.section("draft")

    @property
    def last_step(self) -> int:
        return self.position.last_step or self.updater.total_steps

    def step(self, micro_batches: Iterator[MicroBatch]) -> Step:
        """Runs one optimizer step, consuming micro-batches up to the step's last.

        A short step, or a rank with no data, needs no special case.
        """
        updater, detector = self.updater, self.detector
        packs, sums = [], []
        with detector.section("optimizer"):
            updater.zero_grad()
        while True:
            with detector.section("data"):
                item = next(micro_batches)
                batch = self.task.to_device(item.batch)
            with detector.section("target"):
                batch, target_flops = self.task.run_target(batch)
            result: LossSums = updater.accumulate(batch, item.last)
            detector.add_flops("target", target_flops)
            detector.add_flops("draft", result.flops)
            packs.append(item.conversations)
            sums.append(result._replace(loss=result.loss.detach()))
            if item.last:
                break
        if problem := updater.world.first_of(item.problem):
            raise Starved(problem)
        with detector.section("optimizer"):
            update = updater.update()
        self.position.step = item.global_batch.step
        if update.applied:
            self.position.suspects = []
            self.position.idle += update.grad_norm == 0
        else:
            bad_packs = [pack for pack, result in zip(packs, sums, strict=True) if not result.loss.isfinite()]
            self._skip(item.global_batch, update, [index for pack in bad_packs for index in pack])
        tokens = int(self.corpus.supervised[item.global_batch.conversations].sum())
        all_tokens = int(self.corpus.lengths[item.global_batch.conversations].sum())
        return Step(item.global_batch, tokens, all_tokens, sums, update)

    def _skip(self, global_batch: GlobalBatch, update: Update, with_bad_loss: list[int]) -> None:
        position = self.position
        position.skipped += 1
        blamed = [index for indices in self.updater.world.gather(with_bad_loss) for index in indices]
        if update.scale_can_fall and not blamed:
            position.overflowed += 1
            logger.info("Step %d overflowed at loss scale %g, and was skipped.", global_batch.step, update.loss_scale)
            return
        position.suspects.append(blamed or global_batch.conversations)
        names = self._names(position.suspects[-1])
        logger.warning("Step %d was not finite, and was skipped: %s.", global_batch.step, names)
        if len(position.suspects) >= self._max_skipped:
            names = self._names([index for step in position.suspects for index in step])
            raise SharedError(
                f"{len(position.suspects)} steps in a row were not finite, up to step {global_batch.step}. The "
                f"conversations: {names}. Look at those, lower optimizer.lr, or widen precision or target.dtype."
            )

    def _names(self, conversations: list[int], most: int = 40) -> str:
        unique = sorted(set(conversations))
        more = f" and {len(unique) - most} more" if len(unique) > most else ""
        return "; ".join(map(self.corpus.where, unique[:most])) + more

    def state(self) -> tuple[list[tuple[str, int, Tensor]], dict[str, Any]]:
        """Returns this rank's tensor slices, and the rest of the state for the manifest."""
        generators = [(key, 0, generator.get_state()) for key, generator in self._generators().items()]
        rest = {"position": asdict(self.position), "updater": self.updater.state(), "shapes": self.updater.shapes}
        return [*self.updater.slices(), *generators], rest

    @progress("loading the checkpoint")
    def load(self, checkpoint: Checkpoint) -> None:
        self.position = Position(**checkpoint.manifest["position"])
        self.updater.load(checkpoint.read, checkpoint.manifest["updater"])
        for key, generator in self._generators().items():
            if checkpoint.has(key):  # A rank that the saved run didn't have keeps its fresh generator.
                generator.set_state(checkpoint.read(key))

    def _generators(self) -> dict[str, torch.Generator]:
        world = self.updater.world
        generators = {f"rng/cpu/{world.rank}": torch.default_generator}
        if world.device.type == "cuda":
            generators[f"rng/cuda/{world.rank}"] = torch.cuda.default_generators[world.device.index]
        return generators
