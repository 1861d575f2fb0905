"""The kinds of MTP head that can be tuned: their classes in transformers, their tensors, and how vLLM runs them."""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

_IN_QWEN = {
    "pre_fc_norm_embedding.": "mtp.pre_fc_norm_embedding.",
    "pre_fc_norm_hidden.": "mtp.pre_fc_norm_hidden.",
    "fc.": "mtp.fc.",
    "norm.": "mtp.norm.",
    "layer.": "mtp.layers.0.",
}
_AFTER_THE_LAST_LAYER = {
    "pre_fc_norm_embedding.": "model.layers.{layers}.enorm.",
    "pre_fc_norm_hidden.": "model.layers.{layers}.hnorm.",
    "fc.": "model.layers.{layers}.eh_proj.",
    "norm.": "model.layers.{layers}.shared_head.norm.",
    "layer.": "model.layers.{layers}.",
}
COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
"""The keys under which configs give the number of MTP layers."""


@dataclass(frozen=True)
class Family:
    """One kind of head. The defaults are DeepSeek-V3's."""

    title: str
    package: str
    """The family's package in `transformers.models`."""
    class_prefix: str
    is_qwen: bool = False
    """True if the tensors are under `mtp.`, the attention is gated, and the norms multiply by 1 + weight."""
    count_key: str = "num_nextn_predict_layers"
    """The one of `COUNT_KEYS` that vLLM reads for this family."""
    rotary_class: str = "RotaryEmbedding"
    has_latent_attention: bool = False
    hides_first_token: bool = True
    """True if vLLM zeroes the embedding at position 0."""

    def class_named(self, name: str) -> Any:
        module = import_module(f"transformers.models.{self.package}.modeling_{self.package}")
        return getattr(module, self.class_prefix + name)

    def prefixes(self, target_layers: int) -> dict[str, str]:
        """Maps each prefix of our weight names to its prefix in a model's files."""
        names = _IN_QWEN if self.is_qwen else _AFTER_THE_LAST_LAYER
        return {ours: stored.format(layers=target_layers) for ours, stored in names.items()}


_QWEN3_NEXT = Family("Qwen3-Next", "qwen3_next", "Qwen3Next", is_qwen=True, hides_first_token=False)
_QWEN3_5 = replace(
    _QWEN3_NEXT,
    title="Qwen3.5",
    package="qwen3_5",
    class_prefix="Qwen3_5",
    count_key="mtp_num_hidden_layers",
    rotary_class="TextRotaryEmbedding",
)
FAMILIES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, title="Qwen3.5 MoE", package="qwen3_5_moe", class_prefix="Qwen3_5Moe"),
    "qwen3_next": _QWEN3_NEXT,
    "deepseek_v3": Family("DeepSeek-V3", "deepseek_v3", "DeepseekV3", has_latent_attention=True),
    "glm4_moe": Family("GLM-4.5", "glm4_moe", "Glm4Moe"),
}


def family_of(config: dict[str, Any]) -> Family | None:
    """Returns the family of the model with this `config.json`, with or without a vision tower, or None."""
    return FAMILIES.get(str(config.get("model_type")).removesuffix("_text"))


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or config


def declared_layers(config: dict[str, Any]) -> int | None:
    """Returns the number of MTP layers that a config declares. A fine-tune may declare layers that it lacks."""
    counts = (part.get(key) for part in (text_part(config), config) for key in COUNT_KEYS)
    return next((count for count in counts if count is not None), None)
