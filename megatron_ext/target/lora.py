"""Reads the config of a LoRA adapter, as PEFT saves one."""

from typing import Any

from megatron_ext.errors import require

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_IT = "Merge it into its base with PEFT's merge_and_unload, and name the result."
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
    """Checks the config of the adapter `name`, and returns the base model that it was trained on."""
    kind, start = settings.get("peft_type"), settings.get("init_lora_weights", True)
    require(kind == "LORA", f"{name} is a {kind} adapter, and only LoRA is read. {MERGE_IT}")
    variants = [key for key in _VARIANTS if settings.get(key)]
    variants += [] if start in (True, False, "gaussian", "eva", "orthogonal") else [f"init_lora_weights={start}"]
    require(not variants, f"The adapter {name} uses {', '.join(variants)}, and only plain LoRA is read. {MERGE_IT}")
    for key in ("base_model_name_or_path", "lora_alpha"):
        require(settings.get(key), f"The {CONFIG} of {name} has no {key}. Add it.")
    return settings["base_model_name_or_path"]
