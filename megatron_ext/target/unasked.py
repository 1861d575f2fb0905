"""Keeps transformers from fetching or loading what the user didn't ask for."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from transformers.integrations import hub_kernels, peft
from transformers.models.auto import auto_factory

from megatron_ext.kernels.launch import INTERPRETED

_UNPACKED = ("fp8", "mxfp4")
"""transformers runs these formats only with kernels from the hub, and can also turn them into plain weights."""


def make_plain(config: Any) -> None:
    """Drops the keys by which a model's config.json would choose code to run, or another file of weights."""
    config._attn_implementation = config._experts_implementation = None
    vars(config).pop("transformers_weights", None)
    for part in (config, config.get_text_config()):
        quantisation = getattr(part, "quantization_config", None) or {}
        if quantisation.get("quant_method") in _UNPACKED:
            quantisation["dequantize"] = True


def hide_gpu_libraries() -> None:
    """Keeps transformers from importing flash-linear-attention without a GPU, which is slow and warns."""
    if not (torch.cuda.is_available() or INTERPRETED):
        sys.modules.setdefault("fla", None)  # type: ignore[arg-type]


@contextmanager
def nothing_unasked(attention: str | None) -> Iterator[None]:
    """Blocks unrequested kernels and adapters. transformers has no argument that turns off either.

    `attention` is `target.attention`, which may name a kernel on the hub.
    """
    with ExitStack() as changes:
        if "/" not in (attention or ""):  # Quantisers fetch kernels, and so does flash attention if it isn't installed.
            changes.enter_context(patch.object(hub_kernels, "get_kernel_hub", _refuse_kernel, create=True))
        for module in (auto_factory, peft):  # If PEFT is installed, an adapter beside whole weights is added to them.
            changes.enter_context(patch.object(module, "find_adapter_config_file", lambda *_, **__: None))
        yield


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    """Refuses a hub kernel. A model that has torch code for the same job catches this error and runs that code."""
    raise FileNotFoundError(f"It would fetch and run {name} from the hub, which target.attention doesn't name.")
