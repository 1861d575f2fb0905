"""Saves checkpoints in the background while training continues."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.errors import UserError, one_line
from megatron_ext.files import file_digest, flush, remove
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import SharedError, World
from megatron_ext.training.checkpoint import Checkpoints

logger = logging.getLogger(__name__)


class _Save(NamedTuple):
    step: int
    contents: dict[str, Any]
    written: Future[dict[str, Any]]


class Saver:
    """Runs one save at a time. Every rank must make the same calls.

    A background thread writes and hashes this rank's file. Everything else happens in the caller's thread.
    """

    def __init__(self, checkpoints: Checkpoints, world: World, writer: ThreadPoolExecutor) -> None:
        self._checkpoints, self._world, self._writer = checkpoints, world, writer
        self._pending: _Save | None = None
        self.newest_step = 0
        """The step of the latest save that this saver started."""

    @progress("copying the weights for a checkpoint")
    def begin(self, step: int, slices: Iterable[tuple[str, int, Tensor]], contents: dict[str, Any]) -> None:
        """Starts a save, and returns once the `slices` are copied.

        `contents` goes into the manifest, and must have `shapes` and `score`.
        """
        self.finish()
        copies = [(key, start, tensor.to("cpu", copy=True)) for key, start, tensor in slices]
        path = self._checkpoints.staged(step) / f"rank-{self._world.rank:05d}.safetensors"
        self._pending, self.newest_step = _Save(step, contents, self._writer.submit(_write, path, copies)), step

    def poll(self) -> None:
        """Finishes the save if no rank would have to wait."""
        if self._pending and self._world.total(np.array([int(self._pending.written.done())])) == self._world.size:
            self.finish()

    def finish(self) -> None:
        save, self._pending = self._pending, None
        if save is None:
            return
        world, checkpoints = self._world, self._checkpoints
        try:
            with progress("saving a checkpoint"), world.together():
                entry = save.written.result()
            files = {name: value for one in world.collect(entry) for name, value in one.items()}
            folder = world.by_leader(lambda _: checkpoints.complete(save.step, files, save.contents))
        except UserError as error:
            if world.leads:
                remove(checkpoints.staged(save.step))
            raise type(error)(
                f"Step {save.step} can't be saved in {checkpoints.folder}: {one_line(error)}. The earlier checkpoints "
                "are whole. Free some space, and the same command resumes."
            ) from error
        logger.info("Saved %s.", folder)


@contextmanager
def background_saver(checkpoints: Checkpoints, world: World) -> Iterator[Saver]:
    """Yields a `Saver`, and finishes its last save when the block ends.

    It doesn't if the block raises an error that the other ranks don't know of.
    """
    with ThreadPoolExecutor(1) as writer:
        saver, agreed = Saver(checkpoints, world, writer), world.size == 1
        try:
            yield saver
            agreed = True
        except SharedError:
            agreed = True
            raise
        finally:
            if agreed:
                with world.watchdog():
                    saver.finish()


def _write(path: Path, slices: list[tuple[str, int, Tensor]]) -> dict[str, Any]:
    spans = {key: [start, start + len(tensor)] for key, start, tensor in slices}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file unreadable to the user's group.
    try:
        save_file({key: tensor for key, _, tensor in slices}, path)
    except SafetensorError as error:
        raise OSError(one_line(error)) from error
    slices.clear()
    path.chmod(mode)
    flush(path)
    return {path.name: {"sha256": file_digest(path), "slices": spans}}
