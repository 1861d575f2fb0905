"""Places a record's images in its messages, and loads them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.data.config import ImageRules
from megatron_ext.data.reading.fields import IMAGES, OTHER_MEDIA, Fields
from megatron_ext.data.reading.image_files import facts_of, inlined
from megatron_ext.data.reading.messages import (
    Conversation,
    Message,
    expect,
    image_part,
    image_parts,
    is_image,
    parts_of,
    reference_in,
    unquoted,
)
from megatron_ext.data.reading.records import MOST_INLINE_CHARS

_MARK = re.compile(r"\n?<image>\n?")
"""LLaVA's image marker. A line break beside it belongs to LLaVA's template, and each template writes its own."""
_MOST_IMAGES = 500


def place_images(conversation: Conversation, fields: Fields) -> None:
    """Moves the images of an `image` or `images` field into the messages.

    They fill the messages' placeholders or, if there are none, go before the first user message.
    """
    for name in OTHER_MEDIA:
        expect(
            not fields.get(name),
            f"it has {name.removesuffix('s')}, and only text and images can be trained on; "
            f"to train without that field, set +data.fields.{name}=null",
        )
    given = [reference_in(value) for name in IMAGES for value in _listed(fields.pop(name, None), name)]
    asking = [message for message in conversation.messages if message["role"] != "assistant"]
    if given and not any(_empty_places(asking)):
        for message in asking:
            _split_at_marks(message)
    if given and not any(_empty_places(asking)):
        question = next((message for message in asking if message["role"] == "user"), None)
        expect(question, "it has an image, and no user's message to put it in")
        assert question is not None
        question["content"] = [*(image_part(None) for _ in given), *filter(_is_filled, parts_of(question))]
    places = list(_empty_places(asking))
    expect(len(places) == len(given), f"its messages have places for {len(places)} images, and it has {len(given)}")
    for place, reference in zip(places, given, strict=True):
        expect(reference is not None, "one of its images has no bytes, path or address")
        place["url"] = reference


def read_images(conversation: Conversation, folder: Path | None, rules: ImageRules) -> None:
    """Loads each of the conversation's images, and replaces its reference with a `data:` URL."""
    parts, chars, pixels = image_parts(conversation.messages), 0, 0
    most_pixels = max(rules.max_record_pixels, rules.max_pixels)  # The processor holds all of a row's images at once.
    expect(len(parts) <= _MOST_IMAGES, f"it has {len(parts):,} images, and a record may have {_MOST_IMAGES}")
    for part in parts:
        url = part["image_url"]["url"] = inlined(part["image_url"]["url"], folder, rules)
        chars += len(url)
        expect(chars <= MOST_INLINE_CHARS, f"its images have more than {MOST_INLINE_CHARS * 3 // 4:,} bytes in all")
        pixels += math.prod(facts_of(url).size)
        expect(pixels <= most_pixels, f"its images have more pixels in all than data.max_record_pixels={most_pixels}")


def _listed(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        value = unquoted(value, name)
    values = value if isinstance(value, list) else [value]
    return [one for one in values if one]


def _empty_places(messages: list[Message]) -> Iterator[dict[str, Any]]:
    return (part["image_url"] for part in image_parts(messages) if part["image_url"]["url"] is None)


def _split_at_marks(message: Message) -> None:
    parts = []
    for part in parts_of(message):
        if is_image(part):
            parts.append(part)
            continue
        for number, text in enumerate(_MARK.split(part["text"])):
            parts += [image_part(None)] if number else []
            parts.append({"type": "text", "text": text})
    if len(parts) > len(parts_of(message)):
        message["content"] = list(filter(_is_filled, parts))


def _is_filled(part: dict[str, Any]) -> bool:
    return is_image(part) or bool(part["text"])
