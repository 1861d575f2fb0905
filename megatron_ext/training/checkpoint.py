"""Checkpoints that can be loaded with any parallel layout, on any number of ranks.

Each rank writes its flat slices to one safetensors file. A manifest says where each slice belongs, and has every file's
checksum. The folder gets its final name only when all of that is on disk.
"""

import logging
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megatron_ext.errors import UserError, require
from megatron_ext.files import (
    DamagedFile,
    clear_leftovers,
    file_digest,
    publish,
    read_sealed,
    remove,
    require_version,
    write_sealed,
)
from megatron_ext.monitoring.progress import progress
from megatron_ext.parallel.world import World
from megatron_ext.training.manifest_v1 import from_version_1

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
BYTES_PER_PARAMETER = 12  # Each has an fp32 master weight and two optimizer moments.
_NAME = re.compile(r"step-\d+")
_OURS = re.compile(r"manifest\.json|rank-\d+\.safetensors")


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


class Checkpoint:
    """One saved step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @cached_property
    def manifest(self) -> dict[str, Any]:
        try:
            manifest = read_sealed(self.folder / "manifest.json")
        except (FileNotFoundError, DamagedFile) as error:
            raise Damaged(f"The checkpoint {self.folder} is damaged: its manifest can't be read.") from error
        require_version(manifest["version"], FORMAT_VERSION, self.folder)
        return from_version_1(manifest) if manifest["version"] == 1 else manifest

    def verified(self) -> "Checkpoint":
        if damage := self.damage():
            raise Damaged(damage)
        return self

    @progress("checking a checkpoint")
    def damage(self, part: int = 0, parts: int = 1) -> str | None:
        """Describes any damage to the manifest or to this share of the files, or returns None."""
        try:
            files = list(self.manifest["files"].items())
        except Damaged as damage:
            return str(damage)
        for name, entry in files[part::parts]:
            if not (self.folder / name).is_file() or file_digest(self.folder / name) != entry["sha256"]:
                return f"The checkpoint {self.folder} is damaged: {name} is missing or fails its checksum."
        return None

    def has(self, key: str) -> bool:
        return any(key in entry["slices"] for entry in self.manifest["files"].values())

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Reads a range of a flat tensor from whichever files hold it."""
        pieces = []
        for name, entry in self.manifest["files"].items():
            first, end = entry["slices"].get(key, (0, 0))
            low, high = max(first, start), end if stop is None else min(end, stop)
            if low < high:
                with safe_open(self.folder / name, "pt") as file:
                    pieces.append((low, file.get_slice(key)[low - first : high - first]))
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])])

    def weights(self) -> dict[str, Tensor]:
        return {name: self.read(f"weight/{name}").view(shape) for name, shape in self.manifest["shapes"].items()}


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, folder: Path, keep: int = 1) -> None:
        self.folder, self._keep = folder, keep

    def all(self) -> list[Checkpoint]:
        """Returns all the checkpoints, oldest first."""
        folders = [path for path in self.folder.glob("step-*") if _NAME.fullmatch(path.name)]
        return [Checkpoint(path) for path in sorted(folders, key=lambda path: int(path.name[5:]))]

    def newest(self, world: World | None = None) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, or None if there are no checkpoints.

        It raises if all of them are damaged, since starting again is the user's decision. With a `world`, every rank
        must call this, and each checks its share of the files.
        """
        found = world.by_leader(lambda _: self.all()) if world else self.all()
        damage = None
        for checkpoint in reversed(found):
            damage = _agreed_damage(checkpoint, world) if world else checkpoint.damage()
            if damage is None:
                return checkpoint
            logger.warning("%s Trying the one before it.", damage)
        require(
            not found,
            f"{damage} Every checkpoint in {self.folder} is damaged. Restore one, or remove them to start again.",
        )
        return None

    def best(self) -> Checkpoint | None:
        """Returns the best-scoring checkpoint, among those that were evaluated in the same way as the latest."""
        scored = []
        for checkpoint in self.all():
            try:
                if checkpoint.manifest["score"] is not None:
                    scored.append(checkpoint)
            except Damaged as damage:
                logger.warning("%s It can't count as the best.", damage)
        present = scored[-1].manifest["scored_by"] if scored else None
        # The first release didn't record how it scored, so its scores are assumed to be comparable.
        alike = [checkpoint for checkpoint in scored if checkpoint.manifest["scored_by"] in (None, present)]
        return max(reversed(alike), key=lambda checkpoint: checkpoint.manifest["score"], default=None)

    def to_export(self, newest: Checkpoint) -> Checkpoint:
        """Returns the checkpoint to export: the best if the run stopped for lack of gain, or else the newest."""
        best = self.best() if newest.manifest["stalled"] else None
        return best.verified() if best else newest

    def tidy(self, step: int) -> None:
        """Prepares to resume from `step`.

        It clears what a kill left, and sets aside later, damaged checkpoints.
        """
        clear_leftovers(self.folder)
        for checkpoint in self.all():
            if int(checkpoint.folder.name[5:]) > step:
                publish(checkpoint.folder, self.folder / f"damaged-{checkpoint.folder.name}")

    def staged(self, step: int) -> Path:
        """Returns the temporary folder in which the ranks write a step's files."""
        return self.folder / f".step-{step:08d}.partial"

    def complete(self, step: int, files: dict[str, Any], contents: dict[str, Any]) -> Path:
        """Writes the manifest for the staged `files`, publishes the checkpoint, and removes those that are no longer
        kept.
        """
        final, manifest = self.folder / f"step-{step:08d}", {"version": FORMAT_VERSION, "step": step, **contents}
        write_sealed(self.staged(step) / "manifest.json", {**manifest, "files": files})
        publish(self.staged(step), final)
        best = self.best()
        for old in self.all()[: -self._keep]:
            has_users_files = not all(_OURS.fullmatch(path.name) for path in old.folder.iterdir())
            if not (has_users_files or old.folder.is_symlink() or (best and old.folder == best.folder)):
                # Renaming it first means that a half-deleted checkpoint never has a real name.
                remove(old.folder.rename(self.folder / f".{old.folder.name}.old"))
        return final


def _agreed_damage(checkpoint: Checkpoint, world: World) -> str | None:
    with world.together():
        damage = checkpoint.damage(world.rank, world.size)
    return world.first_of(damage)
