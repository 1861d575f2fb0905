"""What a card must say about serving a draft with images, where the engines differ."""

import re

from megatron_ext.target.served import ServedTarget

_TAKES_IMAGES = re.compile(r".*ForConditionalGeneration")
_MROPE = re.compile(r"(Qwen2(_5_)?VL|Qwen3VL|Qwen3_5|Glm4v).*")


def image_caveats(target: ServedTarget, method: str) -> list[str]:
    """Shell comments. There are none for a target that reads only text."""
    architecture = target.architecture or ""
    if not _TAKES_IMAGES.fullmatch(architecture):
        return []
    caveats = []
    if target.processor_args:
        caveats.append("# The draft expects images as --mm-processor-kwargs sets them. Only vLLM's line has that.")
    if _MROPE.fullmatch(architecture):
        caveats.append(
            "# After an image, the draft expects the positions of vLLM's default runner, V2. V1 gives it others."
        )
    if method == "eagle3":
        caveats.append(
            "# At an image, the draft expects the placeholder's embedding, as in vLLM. SGLang gives another."
        )
    return caveats
