"""Finds a target's processor for images, without loading it or the libraries that it needs."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from megatron_ext.data.chat.images import ImageFormat
from megatron_ext.data.chat.tokenising import Tokeniser
from megatron_ext.data.reading.image_files import INSTALL
from megatron_ext.errors import require
from megatron_ext.files import digest, file_digest
from megatron_ext.target.files import TargetFiles

_FILES = ("preprocessor_config.json", "processor_config.json")
_TEMPLATE = "chat_template.json"


def image_format(files: TargetFiles, arguments: dict[str, Any]) -> ImageFormat | None:
    """Returns the target's image format, or None if it takes no images. `arguments` are `data.processor_args`."""
    if getattr(files.model_config, "vision_config", None) is None:
        return None
    paths = [files.folder / name for name in (*_FILES, _TEMPLATE)]
    fingerprint = digest([[file_digest(path) for path in paths if path.is_file()], arguments])
    return ImageFormat(partial(_load, files, arguments), arguments, fingerprint, Tokeniser(files.tokenizer))


def _load(files: TargetFiles, arguments: dict[str, Any]) -> Any:
    # Without torchvision, transformers would resize with Pillow, and give other pixels than an engine's.
    require(find_spec("torchvision"), f"The data has images, and torchvision is missing. {INSTALL}")
    require(
        any((files.folder / name).is_file() for name in _FILES),
        f"The data has images, and {files.name} has no {' or '.join(_FILES)}. Save the model's processor with it.",
    )
    require(
        not getattr(files.config, "cross_attention_layers", None),
        f"{files.name} reads images by cross-attention, which no engine drafts for. Train it on text alone.",
    )
    from transformers import AutoProcessor

    with files.loading("processor"):
        processor = AutoProcessor.from_pretrained(files.folder, trust_remote_code=files.settings.trust_remote_code)
    require(
        getattr(processor, "image_token", None) and hasattr(processor, "image_processor"),
        f"The processor of {files.name} names no token for an image, so its prompts can't be laid out here.",
    )
    known = {*processor.image_processor.valid_kwargs.__annotations__}
    unknown = sorted(arguments.keys() - known)
    require(not unknown, f"data.processor_args has {unknown}, and this processor takes {', '.join(sorted(known))}.")
    return processor
