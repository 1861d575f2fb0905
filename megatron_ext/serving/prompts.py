"""Builds vLLM requests from prompt token ids, with or without images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from megatron_ext.errors import require

IMAGE_FLAG = "--enable-scale-out"
"""The flag that enables vLLM's only endpoint for token ids together with images."""


class PlacedImage(Protocol):
    """An image among a prompt's tokens."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def url(self) -> str: ...


class HasPlaceholder(Protocol):
    """A model's format for images."""

    @property
    def placeholder_id(self) -> int: ...


@dataclass(frozen=True)
class EnginePrompt:
    """A prompt's token ids, its images, and the id of the placeholder that a chat template writes for an image."""

    tokens: list[int]
    images: Sequence[PlacedImage] = ()
    placeholder: int | None = None

    @classmethod
    def of(cls, tokens: list[int], images: Sequence[PlacedImage], image_format: HasPlaceholder | None) -> Self:
        return cls(tokens, images, image_format.placeholder_id if images and image_format else None)

    def request(self, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Returns the request's endpoint and body, with these sampling `settings`. The images are read only now."""
        if not self.images:
            return "/v1/completions", {"prompt": self.tokens, "return_token_ids": True, **settings}
        assert self.placeholder is not None
        tokens = list(self.tokens)
        for image in reversed(self.images):  # vLLM expands each image's placeholder itself.
            tokens[image.start : image.end] = [self.placeholder]
        parts = [{"type": "image_url", "url": image.url()} for image in self.images]
        sampling = {key: value for key, value in settings.items() if key != "cache_salt"}
        body = {"token_ids": tokens, "content_parts": parts, "sampling_params": sampling, "return_token_ids": True}
        return "/inference/v1/generate", body | {"cache_salt": settings.get("cache_salt")}

    def require_read(self, reply: Mapping[str, Any], url: str) -> None:
        """Refuses a reply if the server expanded the prompt to different tokens than ours."""
        read = (reply.get("prompt_token_ids") or []) if self.images else self.tokens
        require(
            read == self.tokens,
            f"{url} made {len(read):,} tokens of a prompt with images, which are not the {len(self.tokens):,} that the "
            "target's processor makes here. Give data.processor_args what the server has in --mm-processor-kwargs.",
        )
