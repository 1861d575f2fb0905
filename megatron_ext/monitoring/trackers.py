"""Writes rows of metrics to `metrics.jsonl`, TensorBoard and Weights & Biases."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ext.errors import one_line
from megatron_ext.files import digest, flush, read_journal, write_text
from megatron_ext.monitoring.config import LogConfig

logger = logging.getLogger(__name__)


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    return read_journal(path, keys=("step", "skipped_steps", "ranks", "stragglers"))


def _finite(value: Any) -> Any:
    """Replaces non-finite numbers with None, since JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scalars(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    """Yields the numbers in a row, under flat names such as `accuracy/0`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from scalars(item, f"{name}/{key}" if name else str(key))
    elif isinstance(value, int | float):
        yield name, value


class _TensorBoard:
    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: Path, project: str, settings: dict[str, Any]) -> None:
        import wandb

        identity = digest(str(folder.resolve()))
        # By default, wandb uploads the console log, which quotes the data, and the command line, paths and git remote.
        discreet = wandb.Settings(
            console="off", x_disable_meta=True, x_disable_machine_info=True, disable_git=True, save_code=False
        )
        self._run = wandb.init(
            project=project,
            name=folder.name,
            id=identity,
            resume="allow",
            dir=folder,
            config=settings,
            settings=discreet,
        )
        self._run.define_metric("*", step_metric="step")  # wandb's own step can't go back, as a resumed run's does.

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values)

    def close(self) -> None:
        self._run.finish()


class Trackers:
    """Sends metrics to each destination.

    A tracker that fails is reported and dropped, while the run and `metrics.jsonl` continue.
    """

    def __init__(self, config: LogConfig, metrics: Path, step: int, settings: dict[str, Any]) -> None:
        """Drops the rows of `metrics` after `step`, since the resumed run will write them again."""
        self._metrics, folder = metrics, metrics.parent
        kept = [row for row in read_metrics(metrics) if row["step"] <= step] if metrics.exists() else []
        write_text(metrics, "".join(json.dumps(row) + "\n" for row in kept))
        self._trackers: dict[str, Any] = {}
        if config.tensorboard:
            self._open("TensorBoard", lambda: _TensorBoard(folder, step))
        if project := config.wandb_project:
            self._open("Weights & Biases (the wandb extra)", lambda: _WeightsAndBiases(folder, project, settings))

    def write(self, row: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(_finite(row)) + "\n")
        flush(self._metrics)
        for name, tracker in list(self._trackers.items()):
            with self._guarded(name):
                tracker.write(row["step"], dict(scalars(row)))

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._guarded(name):
                tracker.close()

    def _open(self, name: str, make: Callable[[], Any]) -> None:
        with self._guarded(name):
            self._trackers[name] = make()

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._trackers.pop(name, None)
            logger.warning("%s failed, and the run continues without it: %s", name, one_line(error))
