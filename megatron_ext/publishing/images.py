"""What a card must say about serving a draft with images, where the engines differ."""

import re

_TAKES_IMAGES = re.compile(r".*ForConditionalGeneration")
_MROPE = re.compile(r"(Qwen2(_5_)?VL|Qwen3VL|Qwen3_5|Glm4v).*")


def image_caveats(architecture: str | None, method: str) -> list[str]:
    """Shell comments. There are none for a target that reads only text."""
    if not _TAKES_IMAGES.fullmatch(architecture or ""):
        return []
    caveats = []
    if _MROPE.fullmatch(architecture or ""):
        caveats.append(
            "# After an image, the draft expects the positions of vLLM's default runner, V2. V1 gives it others."
        )
    if method == "eagle3":
        caveats.append(
            "# At an image, the draft expects the placeholder's embedding, as in vLLM. SGLang gives another."
        )
    return caveats
