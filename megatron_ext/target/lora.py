"""Adds a LoRA adapter, as PEFT saves one, to its base model's weights."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megatron_ext.errors import require

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MEND = "Merge it into its base with PEFT's merge_and_unload, and name the result."
# Each of these changes what the two matrices mean, or the base's weights, and the tensors' names don't show it.
_VARIANTS = (
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_dora",
)


def base_of(name: str, settings: dict[str, Any]) -> str:
    """The base model that the adapter `name` was trained on, from its config."""
    kind, start = settings.get("peft_type"), settings.get("init_lora_weights", True)
    require(kind == "LORA", f"{name} is a {kind} adapter, and only LoRA is read. {_MEND}")
    variants = [key for key in _VARIANTS if settings.get(key)]
    variants += [] if start in (True, False, "gaussian", "eva", "orthogonal") else [f"init_lora_weights={start}"]
    require(not variants, f"The adapter {name} uses {', '.join(variants)}, and only plain LoRA is read. {_MEND}")
    for key in ("base_model_name_or_path", "lora_alpha"):
        require(settings.get(key), f"The {CONFIG} of {name} has no {key}. Add it.")
    return settings["base_model_name_or_path"]


@torch.no_grad()
def merge(model: Any, name: str, settings: dict[str, Any], path: Path) -> None:
    """Each sum is taken in fp32, and rounded once."""
    linear = {key: module for key, module in model.named_modules() if type(module) is nn.Linear}
    pairs: dict[nn.Linear, dict[str, Tensor]] = defaultdict(dict)
    for key, matrix in load_file(path).items():
        parts = re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", key)
        place, half = parts.groups() if parts else ("", "")
        module = linear.get(place) or linear.get(place.replace("language_model.", ""))  # It may be the text part alone.
        require(
            module is not None and module is not model.get_output_embeddings(),
            f"The adapter {name} has {key}, which is no LoRA matrix of a linear layer below the head. {_MEND}",
        )
        assert module is not None
        pairs[module][half] = matrix.to(module.weight.device, torch.float32)
    for module, pair in pairs.items():
        weight = module.weight
        require(
            len(pair) == 2 and (len(pair["B"]), pair["A"].shape[1]) == weight.shape,
            f"The matrices of {name} don't fit {settings['base_model_name_or_path']}. Check the base in its {CONFIG}.",
        )
        rank = len(pair["A"])
        divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
        change = pair["B"] @ pair["A"] * settings["lora_alpha"] / divisor
        if isinstance(weight, DTensor):
            change = distribute_tensor(change, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.copy_(weight.float() + change)
