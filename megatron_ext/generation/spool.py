"""Stores the prompts after reading and checking them once, so that each rank can fetch only its own."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_ext.data.reading.messages import Conversation, image_parts
from megatron_ext.files import (
    DamagedFile,
    digest,
    read_sealed,
    remove,
    require_version,
    sealed_line,
    staging,
    unsealed_line,
    write_sealed,
)
from megatron_ext.generation.dialogue import Dialogue

FORMAT_VERSION = 2
"""The spool's format version. A line of version 1 doesn't say where its prompt came from."""


@dataclass(frozen=True)
class Spool:
    """A folder with one line for each prompt, and an index of the lines' offsets."""

    folder: Path
    count: int
    digest: str
    """A digest of all the prompts' messages and request fields."""
    has_images: bool = False

    @classmethod
    def of(cls, parent: Path, key: str, read: Callable[[], Iterable[Dialogue]]) -> "Spool":
        """Opens the spool for `key`, which covers everything that affects the prompts.

        `read` is called only if the spool doesn't exist yet.
        """
        folder = parent / f"prompts-{digest([1, key])}"
        if not folder.exists():
            with staging(folder) as staged:
                _write(staged, read())
            for other in set(parent.glob("prompts-*")) - {folder}:
                remove(other)
        try:
            manifest = read_sealed(folder / "manifest.json")
            require_version(manifest["version"], FORMAT_VERSION, folder)
            return cls(folder, manifest["count"], manifest["digest"], manifest.get("has_images", False))
        except (FileNotFoundError, ValueError, LookupError) as error:
            raise _damaged(folder) from error

    def dialogues(self, indices: Iterable[int], seed: int) -> Iterator[Dialogue]:
        with (self.folder / "lines").open("rb") as lines, (self.folder / "places").open("rb") as places:
            for index in indices:
                places.seek(8 * index)
                lines.seek(min(int.from_bytes(places.read(8), "little"), 1 << 40))
                found, needs_prompt, given, *where = json.loads(unsealed_line(lines.readline()) or "[null, null, null]")
                if found != index:
                    raise _damaged(self.folder)
                yield Dialogue(index, seed, Conversation(**given), needs_prompt, *where)

    def lengths(self, measure: Callable[[Dialogue], int]) -> np.ndarray:
        """Returns the number of tokens in each dialogue's first prompt. The lengths are measured once, and cached."""
        path = self.folder / "lengths.json"
        if not path.exists():
            tokens = list(map(measure, self.dialogues(range(self.count), 0)))
            write_sealed(path, {"version": FORMAT_VERSION, "tokens": tokens})
        return np.array(read_sealed(path)["tokens"], np.int64)


def _write(folder: Path, dialogues: Iterable[Dialogue]) -> None:
    folder.mkdir()
    places, asked, has_images = array("q"), "", False
    with (folder / "lines").open("wb") as lines:
        for index, dialogue in enumerate(dialogues):
            places.append(lines.tell())
            asked = digest([asked, dialogue.messages, dialogue.script, dialogue.request_fields])
            has_images = has_images or bool(image_parts(dialogue.given.messages))
            line = json.dumps([index, dialogue.needs_prompt, vars(dialogue.given), dialogue.where])
            lines.write(sealed_line(f"{line}\n".encode()))
    np.asarray(places, "<i8").tofile(folder / "places")
    manifest = {"version": FORMAT_VERSION, "count": len(places), "digest": asked}
    write_sealed(folder / "manifest.json", manifest | ({"has_images": True} if has_images else {}))


def _damaged(folder: Path) -> DamagedFile:
    return DamagedFile(f"{folder} is damaged. Delete that folder, and it is made again.")
