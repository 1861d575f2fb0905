"""The model card's caveats about serving a draft with images, which the engines handle differently."""

import re

from megatron_ext.target.served import ServedTarget

_TAKES_IMAGES = re.compile(r".*ForConditionalGeneration")


def image_caveats(target: ServedTarget, method: str) -> list[str]:
    """Returns the caveats as shell comments. There are none for a text-only target."""
    architecture = target.architecture or ""
    if not _TAKES_IMAGES.fullmatch(architecture):
        return []
    caveats = []
    if target.processor_args:
        caveats.append("# The draft expects images as --mm-processor-kwargs sets them. Only vLLM's line has that.")
    if method == "eagle3":
        caveats.append(
            "# At an image, the draft expects the placeholder's embedding, as in vLLM. SGLang gives another."
        )
    return caveats
