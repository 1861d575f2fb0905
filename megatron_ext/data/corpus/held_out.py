"""Which conversations are kept out of training, and the prompts by which they are evaluated."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.chat.images import Image, Images
from megatron_ext.data.corpus.files import HELD_OUT_FILE, Manifest
from megatron_ext.data.corpus.images import IMAGES_FOLDER
from megatron_ext.data.reading.image_files import facts_of
from megatron_ext.data.reading.messages import Conversation, image_parts, text_of
from megatron_ext.files import DamagedFile, digest, sealed_line, unsealed_line

_OPENING_OF_TEXT = 256
"""In characters or tokens."""


class HeldOutPrompt(NamedTuple):
    """What a server is sent for a held-out conversation's last answer. `data.max_length` doesn't cut it."""

    tokens: list[int]
    group: str | None
    images: Images = ()

    def line(self) -> bytes:
        images = [[image.digest, image.start, image.length] for image in self.images]
        return sealed_line(json.dumps([self.tokens, self.group, *images]).encode() + b"\n")


def draw_of(conversation: Conversation) -> float:
    """A number in [0, 1) that depends on the user's first message, with its images. A low one is held out.

    Every logged call of a conversation repeats that message, whatever its system prompt and its later turns are.
    """
    if conversation.messages:
        asked = (message for message in conversation.messages if message["role"] == "user")
        first = next(asked, None)
        if first is None:
            return math.inf  # There is no prompt to evaluate it by.
        opening: object = text_of(first["content"] or "").strip()
        if images := image_parts([first]):
            opening = [opening, *(facts_of(part["image_url"]["url"]).digest for part in images)]
    else:
        opening = (conversation.token_ids or conversation.text or "")[:_OPENING_OF_TEXT]
    return int(digest(opening), 16) / 2**64


def read_held_out(corpus: Path, most: int | None = None) -> Iterator[HeldOutPrompt]:
    """Of more than `most` prompts, evenly spaced ones."""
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
