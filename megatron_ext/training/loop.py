"""The training loop. One iteration is one optimizer step."""

import itertools
import logging
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_ext.data.corpus.order import Order
from megatron_ext.errors import Interrupted
from megatron_ext.monitoring.config import LogConfig
from megatron_ext.monitoring.profiler import traced
from megatron_ext.monitoring.progress import Progress, progress
from megatron_ext.training.checkpoint import Checkpoints
from megatron_ext.training.config import TrainConfig
from megatron_ext.training.feed import feed, prefetched
from megatron_ext.training.meter import Meter
from megatron_ext.training.pace import Pace
from megatron_ext.training.saver import Saver, background_saver
from megatron_ext.training.trainer import Starved, Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saving:
    """The settings for when a loop saves, and for what it adds to each checkpoint."""

    checkpoints: Checkpoints
    every: int
    contents: dict[str, Any] = field(default_factory=dict)
    """Extra fields for every manifest."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Extra flat tensors to store in every checkpoint."""


@dataclass(frozen=True)
class Evaluation:
    """The settings for when and how a loop evaluates."""

    every: int
    run: Callable[[Trainer], dict[str, Any]]
    """Evaluates on every rank, and returns metrics for the step's row."""
    score: str
    """The metric by which the best checkpoint is kept."""
    scored_by: str = ""
    """Identifies how the score is measured. Scores are compared only while this stays the same."""


@dataclass(frozen=True)
class Loop:
    """The steps of a run, with their logging, evaluation and saving."""

    trainer: Trainer
    order: Order
    train: TrainConfig
    log: LogConfig
    write: Callable[[dict[str, Any]], None]
    saving: Saving
    traces: Path
    evaluation: Evaluation | None = None
    pace: Pace | None = None
    """If this is set, the time limit decides how many steps the schedule spans. Checkpoints record the time spent."""

    def run(self) -> bool:
        """Returns whether training is over. Raises `Interrupted`, after saving, if asked to stop."""
        trainer, world, meter = self.trainer, self.trainer.updater.world, Meter()
        first = trainer.position.step + 1
        steps = itertools.count(first) if self.pace else range(first, trainer.last_step + 1)
        batches = map(self.order.global_batch, steps)
        stream = feed(batches, trainer.task, trainer.corpus.lengths, self.train.micro_batch_tokens, world)
        stop = None
        trainer.detector.report()  # The first interval starts here.
        with (
            background_saver(self.saving.checkpoints, world) as saver,
            closing(prefetched(stream, world.device)) as micro_batches,
            progress("step", trainer.last_step, first - 1) as bar,
        ):
            for step in itertools.count(first):
                if step > trainer.last_step or self._has_stalled():
                    break
                trace = self.traces / f"step-{step}-rank-{world.rank}.json"
                with world.watchdog(), traced(trace) if step in self.log.profile_steps else nullcontext():
                    try:
                        meter.add(trainer.step(micro_batches))
                    except Starved:
                        if step > first and saver.newest_step < step - 1:
                            self._save(saver, score=None)
                        raise
                    stop = world.agreed_stop_reason()
                    if self.pace and step < trainer.last_step:
                        self._plan(world.broadcast(self.pace.last_step(step, trainer.last_step)), bar)
                    is_final, pauses = step == trainer.last_step, stop or step == self.train.exit_after_steps
                    self._after(meter, bar, saver, ending=is_final or bool(pauses), final=is_final)
                if pauses:
                    break
        if self._has_stalled():
            logger.info("Training stops early: train.patience=%d evaluations brought no gain.", self.train.patience)
        is_over = trainer.position.step >= trainer.last_step or self._has_stalled()
        if stop and not is_over:
            raise Interrupted(stop)
        return is_over

    def _plan(self, last_step: int, bar: Progress) -> None:
        position = self.trainer.position
        if last_step != self.trainer.last_step:
            self.trainer.updater.end_schedule_in(last_step - position.step)
            position.last_step = last_step
            bar.resize(last_step)

    def _after(self, meter: Meter, bar: Progress, saver: Saver, ending: bool, final: bool) -> None:
        """Logs, evaluates and saves after a step, as each is due.

        A save always follows a metrics row, so that a resume never splits a logging interval.
        """
        trainer, evaluation, step = self.trainer, self.evaluation, self.trainer.position.step
        evaluation = evaluation if evaluation and (step % evaluation.every == 0 or final) else None
        saves = ending or evaluation or step % self.saving.every == 0
        with trainer.detector.paused():
            saver.finish() if saves else saver.poll()
        if not saves and step % self.log.every:
            bar.advance()
            return
        statistics = trainer.updater.statistics()
        report = trainer.detector.report()
        row = meter.drain(report) | {"skipped_steps": trainer.position.skipped, **statistics.row()}
        for straggler in report.stragglers:
            logger.warning("%s", straggler)
        if evaluation:
            with trainer.detector.paused():
                row |= evaluation.run(trainer)
            trainer.position.note_score(row[evaluation.score], evaluation.scored_by)
        self.write(row)
        bar.advance(note=_line(row, evaluation.score if evaluation else None))
        if saves:
            with trainer.detector.paused():
                self._save(saver, row[evaluation.score] if evaluation else None)

    def _has_stalled(self) -> bool:
        position, evaluation, patience = self.trainer.position, self.evaluation, self.train.patience
        return bool(evaluation and patience and position.stalls(evaluation.scored_by) >= patience)

    def _save(self, saver: Saver, score: float | None) -> None:
        trainer, saving = self.trainer, self.saving
        slices, state = trainer.state()
        slices += [(key, 0, tensor) for key, tensor in saving.tensors.items() if trainer.updater.world.leads]
        scored_by = self.evaluation.scored_by if self.evaluation else None
        contents = {**saving.contents, **state, "score": score, "scored_by": scored_by, "stalled": self._has_stalled()}
        contents |= self.pace.for_manifest() if self.pace else {}
        saver.begin(trainer.position.step, slices, contents)


def _line(row: dict[str, Any], score: str | None) -> str:
    parts = [
        f"loss {row['loss']:.4f}",
        f"lr {row['lr']:.2e}",
        f"grad norm {row['grad_norm']:.3f}",
        f"{row['all_tokens_per_s']:,.0f} tokens/s ({row['tokens_per_s']:,.0f} supervised)",
        f"{row['tflops']:.3g} TFLOP/s",
    ]
    return " | ".join([*parts, f"{score} {row[score]:.3f}"] if score and row[score] else parts)
