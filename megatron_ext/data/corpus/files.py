"""Defines a corpus's files, and writes them so that tokenising can resume after a kill."""

import logging
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from megatron_ext.data.chat.images import Images
from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.images import IMAGE_ENTRY, IMAGES_FILE, IMAGES_FOLDER, entries_of
from megatron_ext.data.corpus.prefixes import PREFIX_ENTRY, PREFIXES_FILE, Prefixes
from megatron_ext.files import digest, file_digest, read_sealed, remove, require_version, staging, write_sealed

logger = logging.getLogger(__name__)

FORMAT_VERSION = 5
"""The corpus format's version.

It also rises when some input would give different tokens, so that a new run never reuses tokens that were made by older
rules.
"""
INDEX_ENTRY = np.dtype([("length", "<i4"), ("source", "<i4"), ("file", "<i4"), ("number", "<i8")])
"""One row's entry in rows.bin.

A held-out row stores the bitwise complement of its source's index, which is negative.
"""
FILES = ("tokens.bin", "mask.bin", "rows.bin")
HELD_OUT_FILE = "held_out.lines"
CALLS_FILE = "calls.bin"
"""A temporary file with each row's `call_number`, in eight bytes. It is removed when the corpus is finished."""


@dataclass
class Manifest:
    """Counts what has been committed to a corpus's files, so that preparation can resume from there."""

    version: int = FORMAT_VERSION
    records: int = 0
    conversations: int = 0
    """The number of rows. A record gives several if the template rewrites its history, and `split` counts such records.
    """
    split: int = 0
    tokens: int = 0
    cut: int = 0
    from_ids: int | None = None
    """The number of records whose own token ids were used. It is None before version 5, which didn't count them."""
    dropped: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    """The number of records that had each ignored part."""
    notes: dict[str, int] = field(default_factory=dict)
    """The number of records that raised each warning about their tokens."""
    models: dict[str, int] = field(default_factory=dict)
    """The number of records that name each model as the writer of their answers."""
    held_out_fraction: float = 0.0
    held_out: int = 0
    """The number of records that `data.held_out` keeps out of training."""
    held_out_bytes: int = 0
    opens_alike: bool = False
    """True if more than a record's first message decided whether it is held out.

    The `fingerprint` then also covers which rows are held out.
    """
    images: int = 0
    """The number of images in all rows. An image that several rows have counts once for each."""
    images_checksum: int = 0
    processor: str = ""
    """A digest of the settings with which the target's processor reads images."""
    merged: int = 0
    """The number of rows that were merged into a longer one, or that only repeated another."""
    repeated_tokens: int = 0
    """The number of answer tokens that another row has too, and that are trained on only in that row."""
    shared_tokens: int = 0
    """The number of prefix tokens that rows share with another row. If there are any, prefixes.bin lists them."""
    prefixes_checksum: int = 0
    first_broken: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    checksums: list[int] = field(default_factory=lambda: [0] * len(FILES))
    """The CRC-32 of the committed part of each file."""
    fingerprint: str | None = None
    """A digest of the tokens, the masks and the images. It is set once the corpus is finished."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / "manifest.json"
        if not path.exists():
            return cls()
        stored = read_sealed(path, sealed_since=3)
        require_version(stored["version"], FORMAT_VERSION, folder)
        return cls(**stored)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of committed bytes in each file."""
        return 4 * self.tokens, self.tokens, INDEX_ENTRY.itemsize * self.conversations


def read_checked(folder: Path) -> Manifest:
    """Returns the manifest, after checking the files against it.

    A damaged corpus is removed, so that it is built again.
    """
    try:
        manifest = Manifest.read(folder)
        damaged = _damaged_file(folder, manifest) if manifest.records else None
    except (ValueError, LookupError, TypeError):
        damaged = folder / "manifest.json"
    if damaged is None:
        return manifest
    logger.warning("%s is damaged, so the data is tokenised again.", damaged)
    remove(folder)
    return Manifest()


def _damaged_file(folder: Path, manifest: Manifest) -> Path | None:
    for name, size, checksum in zip(FILES, manifest.sizes, manifest.checksums, strict=True):
        path = folder / name
        found = path.stat().st_size if path.exists() else -1
        if found < size or (manifest.fingerprint and found > size):
            return path
        if manifest.version > 1 and _checksum(path, size) != checksum:
            return path
    images, size = folder / IMAGES_FILE, IMAGE_ENTRY.itemsize * manifest.images
    if size and not (images.exists() and _checksum(images, size) == manifest.images_checksum):
        return images
    prefixes, size = folder / PREFIXES_FILE, PREFIX_ENTRY.itemsize * manifest.conversations
    if manifest.shared_tokens and not (prefixes.exists() and _checksum(prefixes, size) == manifest.prefixes_checksum):
        return prefixes
    prompts = folder / HELD_OUT_FILE
    if manifest.held_out and not (prompts.exists() and prompts.stat().st_size >= manifest.held_out_bytes):
        return prompts
    return folder if manifest.version == 1 and _fingerprint(folder, manifest) != manifest.fingerprint else None


def _checksum(path: Path, size: int) -> int:
    checksum, block = 0, 1 << 22
    with path.open("rb") as file:
        for start in range(0, size, block):
            checksum = zlib.crc32(file.read(min(block, size - start)), checksum)
    return checksum


def _fingerprint(folder: Path, manifest: Manifest) -> str:
    index = np.fromfile(folder / "rows.bin", INDEX_ENTRY)
    sides = [np.flatnonzero(index["source"] < 0).tolist()] if manifest.opens_alike else []
    images = [file_digest(folder / IMAGES_FILE), manifest.processor] if manifest.images else []
    return digest([index["length"].tolist(), *(file_digest(folder / name) for name in FILES[:2]), *images, *sides])


class CorpusWriter:
    """Appends rows to a corpus. Anything appended after the last `commit` is dropped when the corpus is reopened."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.manifest = manifest = Manifest.read(folder)
        self._file_numbers = {name: number for number, name in enumerate(manifest.files)}
        self._outputs = [(folder / name).open("ab") for name in (*FILES, CALLS_FILE, IMAGES_FILE, HELD_OUT_FILE)]
        sizes = (
            *manifest.sizes,
            8 * manifest.conversations,
            IMAGE_ENTRY.itemsize * manifest.images,
            manifest.held_out_bytes,
        )
        for output, size in zip(self._outputs, sizes, strict=True):
            output.truncate(size)

    def append(self, example: Example, source: int, where: str, call: int = 0) -> None:
        name, _, number = where.rpartition(" ")
        file = self._file_numbers.setdefault(name, len(self._file_numbers))
        entry = np.array((len(example.tokens), source, file, int(number)), INDEX_ENTRY)
        checksums = self.manifest.checksums
        for index, array in enumerate((example.tokens.astype("<i4"), example.mask, entry)):
            self._outputs[index].write(data := array.tobytes())
            checksums[index] = zlib.crc32(data, checksums[index])
        self._outputs[len(FILES)].write(call.to_bytes(8, "little"))
        if example.images:
            self._append_images(example.images)
        self.manifest.conversations += 1
        self.manifest.tokens += len(example.tokens)

    def _append_images(self, images: Images) -> None:
        manifest, folder = self.manifest, self._folder / IMAGES_FOLDER
        kept = [image if image.source == folder else image.kept_in(folder) for image in images]
        self._outputs[-2].write(data := entries_of(manifest.conversations, kept))
        manifest.images_checksum = zlib.crc32(data, manifest.images_checksum)
        manifest.images += len(images)

    def hold_out(self, prompt_line: bytes) -> None:
        self.manifest.held_out += 1
        self.manifest.held_out_bytes += self._outputs[-1].write(prompt_line)

    def store_prefixes(self, prefixes: Prefixes) -> None:
        if shared := int(prefixes.shared.sum()):
            with staging(self._folder / PREFIXES_FILE) as staged:
                staged.write_bytes(data := prefixes.entries.tobytes())
            self.manifest.shared_tokens, self.manifest.prefixes_checksum = shared, zlib.crc32(data)

    def commit(self) -> None:
        for output in self._outputs:
            output.flush()
            os.fsync(output.fileno())
        self.manifest.files = list(self._file_numbers)
        write_sealed(self._folder / "manifest.json", asdict(self.manifest))

    def finish(self) -> None:
        self.commit()
        self.manifest.fingerprint = _fingerprint(self._folder, self.manifest)
        self.commit()
        remove(self._folder / CALLS_FILE)

    def close(self) -> None:
        for output in self._outputs:
            output.close()
