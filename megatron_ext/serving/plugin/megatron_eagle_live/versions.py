"""Reads what a home says about its drafts."""

import json
from dataclasses import dataclass
from pathlib import Path

from .errors import Refusal

CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class Sighting:
    """The draft that a link led to at one time. Two are equal only if neither the link nor the files changed."""

    folder: Path
    stamps: tuple[tuple[int, ...] | None, ...]

    @property
    def version(self) -> int | None:
        """The draft's number in its home, or None if it is not in `versions/N/draft`."""
        name = self.folder.parent.name
        return int(name) if name.isdecimal() and self.folder.parent.parent.name == "versions" else None

    def __str__(self) -> str:
        return f"version {self.version}" if self.version else f"the draft in {self.folder}"


def look_at(link: Path) -> Sighting | None:
    """Returns the draft that the link leads to, or None if it leads nowhere."""
    try:
        folder = link.resolve(strict=True)
    except (OSError, RuntimeError):  # Before Python 3.13, a loop of links raises the latter.
        return None
    return Sighting(folder, (_stamp(folder / CONFIG), _stamp(folder / WEIGHTS)))


def changed_since(link: Path, moment: float) -> bool:
    try:
        return link.lstat().st_ctime > moment
    except OSError:
        return True


def target_of(folder: Path) -> str | None:
    """Returns the digest of the target that the draft was made for, or None if its version has no record of that."""
    lineage = folder.parent / "lineage.json"
    try:
        return dict(json.loads(lineage.read_bytes())).get("target_digest")
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise Refusal(f"{lineage} is damaged ({error})", "replace") from error


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:  # Reading the draft then gives the reason.
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
