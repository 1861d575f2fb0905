"""Finds the tokens that the model's processor writes for each image, and their position in a row."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.data.chat.tokenising import Tokeniser
from megatron_ext.data.reading.image_files import Facts, bytes_in, data_url, decoded, facts_of
from megatron_ext.data.reading.messages import Message, expect, image_parts
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError, one_line
from megatron_ext.files import DamagedFile, scratch_beside

OTHER_TOKENS = "Give data.processor_args what the server has in --mm-processor-kwargs"


@dataclass(frozen=True)
class Image:
    """An image in a row or a prompt. It takes `length` tokens from `start` on, including any that frame it."""

    digest: str
    start: int
    length: int
    source: str | Path = field(compare=False, repr=False)
    """The image as a `data:` URL, or the folder in which its file is stored."""

    @property
    def end(self) -> int:
        return self.start + self.length

    def read(self) -> bytes:
        if isinstance(self.source, str):
            return bytes_in(self.source)
        path = self._path(self.source)
        if not path.is_file() or hashlib.sha256(data := path.read_bytes()).hexdigest() != self.digest:
            raise DamagedFile(f"{path} is damaged or gone. Delete {self.source.parent}, and it is made again.")
        return data

    def url(self) -> str:
        return self.source if isinstance(self.source, str) else data_url(self.read())

    def kept_in(self, folder: Path) -> "Image":
        """Writes the image to `folder`, and returns a copy that refers to the file and holds no image data.

        Many rows, and many processes, may store the same image.
        """
        path, data = self._path(folder), self.read()
        if not path.is_file() or path.read_bytes() != data:
            with scratch_beside(path) as staged:  # There may be millions, so none is flushed. `read` checks the digest.
                staged.write_bytes(data)
                staged.replace(path)
        return replace(self, source=folder)

    def _path(self, folder: Path) -> Path:
        return folder / self.digest[:2] / self.digest


type Images = tuple[Image, ...]


def keyed(tokens: Sequence[int] | np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """Returns a key that identifies an input.

    It is the tokens, with each image's tokens replaced by negative numbers from that image's digest.
    """
    key = np.array(tokens, np.int32) if images else np.asarray(tokens, np.int32)
    for image in images:
        words = np.frombuffer(bytes.fromhex(image.digest), "<i4") | np.int32(-(2**31))
        key[image.start : image.end] = np.resize(words, image.length)
    return key


class _Expansion(NamedTuple):
    """The text and tokens that the processor writes in place of one image placeholder."""

    text: str
    tokens: np.ndarray
    """The tokens from the first added token to the last. A line break outside those may merge with its neighbour."""


class ImageFormat:
    """Wraps a model's processor, which is loaded for the first image. `fingerprint` is a digest of its settings."""

    def __init__(
        self, load: Callable[[], Any], arguments: dict[str, Any], fingerprint: str, tokeniser: Tokeniser
    ) -> None:
        self._load, self.arguments, self.fingerprint, self._tokeniser = load, arguments, fingerprint, tokeniser
        self._expansion = lru_cache(1024)(self._expand_blank)

    @cached_property
    def processor(self) -> Any:
        return self._load()

    @property
    def placeholder(self) -> str:
        """The text that a chat template writes for an image."""
        return str(self.processor.image_token)

    @cached_property
    def placeholder_id(self) -> int:
        return self._tokeniser.encode(self.placeholder)[0]

    def expanded(self, prompt: str, messages: Sequence[Message]) -> str:
        """Expands each image placeholder in `prompt`, which is the template's text for the messages."""
        images, (first, *rests) = _facts_in(messages), prompt.split(self.placeholder)
        expect(
            len(rests) == len(images),
            f"it has {len(images)} images, and its prompt has {self.placeholder} {len(rests)} times: either the text "
            "spells that out, or the chat template leaves out an image of such a message",
        )
        expansions = (self._expansion(image.size).text for image in images)
        return first + "".join(expansion + rest for expansion, rest in zip(expansions, rests, strict=True))

    def placed(self, tokens: Sequence[int] | np.ndarray, messages: Sequence[Message]) -> Images:
        """Locates the messages' images in the tokens, and returns as many of them as the tokens hold."""
        parts = image_parts(messages)
        facts = _facts_in(messages)
        spans = self._spans(np.asarray(tokens, np.int32), [image.size for image in facts])
        return tuple(
            Image(image.digest, start, length, part["image_url"]["url"])
            for image, part, (start, length) in zip(facts, parts, spans, strict=False)
        )

    def processed(self, images: Sequence[Image]) -> tuple[dict[str, Any], list[int]]:
        """Returns the processor's tensors for only these images, and each image's start in its `input_ids`."""
        pictures = [decoded(image.read()) for image in images]
        tensors = self._process(pictures)
        spans = self._spans(tensors["input_ids"][0].numpy().astype(np.int32), [picture.size for picture in pictures])
        if [length for _, length in spans] != [image.length for image in images]:
            raise UserError(
                "The processor gives an image other tokens than it did when the data was tokenised. Restore "
                "data.processor_args and the target's files, or choose a new output_dir."
            )
        return tensors, [start for start, _ in spans]

    def _process(self, pictures: list[Any]) -> dict[str, Any]:
        text = self.placeholder * len(pictures)
        options = {**self.arguments, "add_special_tokens": False, "return_tensors": "pt"}
        return dict(self.processor(text=[text], images=[pictures], **options))

    def _expand_blank(self, size: tuple[int, int]) -> _Expansion:
        """Expands a blank image of this size. An image's tokens depend only on its size, which `processed` checks."""
        import PIL.Image

        blank, _ = PIL.Image.new("RGB", size), self.processor
        try:
            ids = self._process([blank])["input_ids"][0].tolist()
        except (ValueError, RuntimeError, ArithmeticError) as error:
            problem = f"the target's processor refuses an image of {size[0]} x {size[1]} pixels ({one_line(error)})"
            raise BadRecord(problem) from error
        added = [index for index, token in enumerate(ids) if token in self._tokeniser.added]
        return _Expansion(self._tokeniser.decode(ids), np.array(ids[added[0] : added[-1] + 1], np.int32))

    def _spans(self, tokens: np.ndarray, sizes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Returns each image's start and length.

        It stops at the first image that the tokens lack, or hold with a different length.
        """
        spans: list[tuple[int, int]] = []
        end = 0
        for size in sizes:
            own = self._expansion(size).tokens
            start = _find(tokens, own, end)
            if start < 0:
                break
            spans.append((start, len(own)))
            end = start + len(own)
        last = {start + length for start, length in spans} - {start for start, _ in spans}
        for number, (start, length) in enumerate(spans):
            end = start + length
            if end in last and end < len(tokens) and tokens[end] == _patch_token(tokens[start:end]):
                return spans[:number]
        return spans


def _patch_token(span: Sequence[int] | np.ndarray) -> int:
    """Returns the token, among an image's tokens, whose embedding the model replaces with the image's features."""
    return int(Counter(np.asarray(span).tolist()).most_common(1)[0][0])


def _facts_in(messages: Sequence[Message]) -> list[Facts]:
    return [facts_of(part["image_url"]["url"]) for part in image_parts(messages)]


def _find(tokens: np.ndarray, sought: np.ndarray, start: int) -> int:
    for place in start + np.flatnonzero(tokens[start:] == sought[0]):
        if np.array_equal(tokens[place : place + len(sought)], sought):
            return int(place)
    return -1
