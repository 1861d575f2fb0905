"""The index of each corpus row's images. The image files are in a folder of the corpus, named by their digests."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_ext.data.chat.images import Image, Images

IMAGES_FILE, IMAGES_FOLDER = "images.bin", "images"
IMAGE_ENTRY = np.dtype([("row", "<i8"), ("start", "<i4"), ("length", "<i4"), ("digest", "V32")])
"""One image's entry in images.bin. The entries are in row order."""


def entries_of(row: int, images: Sequence[Image]) -> bytes:
    entries = [(row, image.start, image.length, bytes.fromhex(image.digest)) for image in images]
    return np.array(entries, IMAGE_ENTRY).tobytes()


class ImageIndex:
    """The first `count` entries of a corpus's images.bin."""

    def __init__(self, folder: Path, count: int) -> None:
        self.entries = np.fromfile(folder / IMAGES_FILE, IMAGE_ENTRY, count) if count else np.zeros(0, IMAGE_ENTRY)
        self._rows, self._folder = np.ascontiguousarray(self.entries["row"]), folder / IMAGES_FOLDER

    def of_row(self, row: int) -> Images:
        if not len(self._rows):
            return ()
        entries = self.entries[slice(*self._rows.searchsorted([row, row + 1]))].tolist()
        return tuple(Image(digest.hex(), start, length, self._folder) for _, start, length, digest in entries)

    def rows_in(self, first: int, end: int) -> list[int]:
        """Returns the rows from `first` up to `end` that have images."""
        return np.unique(self._rows[slice(*self._rows.searchsorted([first, end]))]).tolist()
