"""Stores and reads the prompts on which a corpus's held-out conversations are evaluated."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.chat.images import Image, Images
from megatron_ext.data.corpus.files import HELD_OUT_FILE, Manifest
from megatron_ext.data.corpus.images import IMAGES_FOLDER
from megatron_ext.files import DamagedFile, sealed_line, unsealed_line


class HeldOutPrompt(NamedTuple):
    """The prompt that a server gets for a held-out conversation's last answer.

    `data.max_length` doesn't truncate it.
    """

    tokens: list[int]
    group: str | None
    images: Images = ()

    def line(self) -> bytes:
        images = [[image.digest, image.start, image.length] for image in self.images]
        return sealed_line(json.dumps([self.tokens, self.group, *images]).encode() + b"\n")


def read_held_out(corpus: Path, most: int | None = None) -> Iterator[HeldOutPrompt]:
    """Yields the held-out prompts. If there are more than `most`, it yields an evenly spaced sample."""
    count = Manifest.read(corpus).held_out
    if not count:
        return
    with (corpus / HELD_OUT_FILE).open("rb") as lines:
        for stored in itertools.islice(lines, 0, None, math.ceil(count / (most or count))):
            if (line := unsealed_line(stored)) is None:
                raise DamagedFile(f"{corpus / HELD_OUT_FILE} is damaged. Delete {corpus}, and run again.")
            tokens, group, *places = json.loads(line)
            images = (Image(name, start, length, corpus / IMAGES_FOLDER) for name, start, length in places)
            yield HeldOutPrompt(tokens, group, tuple(images))
