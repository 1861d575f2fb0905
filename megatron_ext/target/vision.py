"""Builds the extra inputs that a transformers model needs to see the images among its tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_ext.data.chat.images import ImageFormat, Images

_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id")


class Shown(NamedTuple):
    """The images of a batch, on the host."""

    inputs: dict[str, Any]
    """The model's arguments: the pixels, their sizes, and each token's type."""
    is_image: Tensor
    """[batch, length]: true at each image token."""


class Vision:
    """A model that has its vision tower, and the model's processor."""

    def __init__(self, model: Any, image_format: ImageFormat) -> None:
        self._model, self._format = model, image_format
        ids = [token for name in _MEDIA_TOKENS if (token := getattr(model.config, name, None)) is not None]
        self._media = torch.tensor(ids, device=model.device)
        self._plain = min(set(range(len(ids) + 1)) - set(ids))

    def shown(self, images: Sequence[Images], lengths: Sequence[int]) -> Shown:
        """Loads the images for left-padded rows of these lengths. It doesn't touch the device."""
        width = max(lengths)
        places = [(row, width - lengths[row] + image.start, image) for row, own in enumerate(images) for image in own]
        tensors, starts = self._format.processed([image for _, _, image in places])
        text_shape = tensors.pop("input_ids").shape
        tensors.pop("attention_mask", None)

        def laid_out(by_token: Tensor) -> Tensor:
            rows = by_token.new_zeros(len(lengths), width)
            for (row, place, image), start in zip(places, starts, strict=True):
                rows[row, place : place + image.length] = by_token[0, start : start + image.length]
            return rows

        types = {name: laid_out(value) for name, value in tensors.items() if name.endswith("token_type_ids")}
        return Shown(tensors | types, laid_out(torch.ones(text_shape, dtype=torch.bool)))

    @contextmanager
    def showing(self, tokens: Tensor, shown: Shown) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Yields the tokens and the extra arguments to call the model with.

        An answer may contain an image token, which an engine reads like any other. transformers would look for pixels
        to put there, so another token replaces it everywhere but in the embedding.
        """
        is_stray = torch.isin(tokens, self._media) & ~shown.is_image.to(tokens.device, non_blocking=True)

        def restore(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
            return torch.where(is_stray, tokens, arguments[0]) if arguments[0].shape == tokens.shape else None

        with self._model.get_input_embeddings().register_forward_pre_hook(restore):
            yield tokens.masked_fill(is_stray, self._plain), {k: self._moved(v) for k, v in shown.inputs.items()}

    @property
    def numbers_positions(self) -> bool:
        """True if the model must compute positions itself. Under M-RoPE an image has fewer of them than tokens."""
        return hasattr(self._model.base_model, "rope_deltas")

    def position_offsets(self) -> Tensor:
        """Returns each row's next position minus its length, [batch], after a pass with images."""
        return self._model.base_model.rope_deltas.flatten().to(self._model.device)

    def _moved(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = self._model.dtype if value.is_floating_point() else value.dtype
        return value.to(self._model.device, dtype, non_blocking=True)
