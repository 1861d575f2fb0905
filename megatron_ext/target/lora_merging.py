"""Adds a LoRA adapter, as PEFT saves one, to its base model's weights."""

import copy
import math
import re
from collections import defaultdict
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from megatron_ext.errors import require
from megatron_ext.target.embedding_and_head import decoder_of
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.lora import CONFIG, MERGE_IT

_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


@torch.no_grad()
def merge_adapter(model: Any, files: TargetFiles) -> None:
    """Adds the adapter to the model's weights. Each sum is computed in fp32, and rounded once."""
    settings = files.adapter or {}
    for layer, pair in _pairs(model, files).items():
        weight = layer.weight
        require(
            len(pair) == 2 and (len(pair["B"]), pair["A"].shape[1]) == weight.shape,
            f"The matrices of {files.name} don't fit {files.base_name}. Check the base in its {CONFIG}.",
        )
        down, up = (pair[half].to(weight.device, torch.float32) for half in "AB")
        divisor = math.sqrt(len(down)) if settings.get("use_rslora") else len(down)
        change = up @ down * settings["lora_alpha"] / divisor
        if isinstance(weight, DTensor):
            change = distribute_tensor(change, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.copy_(weight.float() + change)


def _pairs(model: Any, files: TargetFiles) -> dict[nn.Linear, dict[str, Tensor]]:
    """Returns each layer's A and B. An adapter may name a layer as transformers does, or as its base's files do."""
    whole = _whole_model(model, files)
    layers = _linear_layers(model, whole)
    renamings = [one for one in get_model_conversion_mapping(whole) if isinstance(one, WeightRenaming)]
    pairs: dict[nn.Linear, dict[str, Tensor]] = defaultdict(dict)
    for key, matrix in load_file(files.adapter_file).items():
        place, half = parts.groups() if (parts := _MATRIX.fullmatch(key)) else ("", "")
        if place not in layers:
            place = rename_source_key(f"{place}.weight", renamings, [])[0].removesuffix(".weight")
        require(
            place in layers,
            f"The adapter {files.name} has {key}, but only LoRA matrices of linear layers below the head are read. "
            f"{MERGE_IT}",
        )
        if layer := layers[place]:
            pairs[layer][half] = matrix
    return pairs


def _whole_model(model: Any, files: TargetFiles) -> Any:
    """Returns the model or, if only its text part was loaded, a meta-device copy that has the vision tower too."""
    kind = type(files.model_config)
    if isinstance(model.config, kind) or kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return model
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(copy.deepcopy(files.model_config))


def _linear_layers(model: Any, whole: Any) -> dict[str, nn.Linear | None]:
    """Returns the linear layers below the head, by each name that an adapter may use. An unloaded one is None."""

    def below(module: nn.Module, prefix: str = "") -> dict[str, Any]:
        return {
            name: layer
            for name, layer in module.named_modules(prefix=prefix)
            if type(layer) is nn.Linear and layer is not whole.get_output_embeddings()
        }

    if whole is model:
        layers = below(model)
    else:
        decoder_name = next(name for name, module in whole.named_modules() if module is decoder_of(whole))
        left_out = (name for name in below(whole) if not name.startswith(f"{decoder_name}."))
        layers = dict.fromkeys(left_out) | below(decoder_of(model), decoder_name)
    return below(decoder_of(model), "model") | layers  # The first are the names in a model of the text part alone.
