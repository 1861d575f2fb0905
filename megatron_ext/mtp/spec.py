"""A head's shape, which is that of one of its model's layers."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from megatron_ext.drafting.layers import ROPE_TYPES
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.mtp.families import FAMILIES, Family, declared_layers, family_of
from megatron_ext.publishing.folders import VERSION_KEY
from megatron_ext.target.files import head_dim_of

_NOT_OF_THE_HEAD = ("_name_or_path", "auto_map", "transformers_weights", VERSION_KEY)
"""These config keys are dropped: they hold a private path, or refer to files that a head's folder lacks."""
_ONE_VALUE = {"hidden_act": "silu", "rope_interleave": True, "attn_output_gate": True}
_ONE_VALUE |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
"""The only supported value of each key. With another, vLLM, transformers and our layer don't all agree."""


@dataclass(frozen=True)
class Fp8:
    """The way in which one matrix is stored in FP8."""

    scale_name: str
    block: list[int]
    """The rows and the columns that share a scale."""


@dataclass(frozen=True)
class MtpSpec:
    """The shape of an MTP head, and what its export needs besides the weights."""

    config: dict[str, Any]
    """The model's `config.json`."""
    hidden_size: int
    intermediate_size: int
    """The width of the MLP, or of one expert if there are experts."""
    heads: int
    kv_heads: int
    head_dim: int
    target_vocab_size: int
    vocab_size: int
    taps: list[int]
    """The last layer's output and, for a model that takes images, the first layer's input, with their embeddings."""
    router_bias: list[float] | None = None
    """Each expert's `e_score_correction_bias`. It has no gradient and must stay in fp32, so it is not a weight."""
    fp8: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `Fp8` format of each quantised weight. This field and the bias are set when the weights are read."""
    slots: ClassVar[int] = 1
    own_head: ClassVar[bool] = False

    @cached_property
    def family(self) -> Family:
        family = family_of(self.config)
        assert family is not None
        return family

    @cached_property
    def layer_config(self) -> Any:
        return _layer_config(self.config)

    @property
    def target_layers(self) -> int:
        return self.taps[-1]

    @property
    def rotary_dim(self) -> int:
        config = self.layer_config
        if self.family.has_latent_attention:
            return config.qk_rope_head_dim
        return int(self.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))

    @cached_property
    def image_token_id(self) -> int | None:
        return _model_config(self.config).image_token_id if "vision_config" in self.config else None


def spec_of(config: dict[str, Any], name: str) -> MtpSpec:
    """Returns the spec of the MTP head of the model with this `config.json`. `name` is used in messages."""
    family = _require_family(config, name)
    config = {key: value for key, value in config.items() if key not in _NOT_OF_THE_HEAD}
    try:
        layer = _layer_config(config)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise UserError(f"{name} has no {family.title} config ({one_line(error)}). Fetch it again.") from error
    _require_usual(layer, name)
    is_latent, heads = family.has_latent_attention, layer.num_attention_heads
    return MtpSpec(
        config=config,
        hidden_size=layer.hidden_size,
        intermediate_size=getattr(layer, "moe_intermediate_size", None) or layer.intermediate_size,
        heads=heads,
        kv_heads=heads if is_latent else layer.num_key_value_heads,
        head_dim=max(layer.qk_head_dim, layer.v_head_dim) if is_latent else head_dim_of(layer),
        target_vocab_size=layer.vocab_size,
        vocab_size=layer.vocab_size,
        taps=[0, layer.num_hidden_layers] if "vision_config" in config else [layer.num_hidden_layers],
    )


def _require_family(config: dict[str, Any], name: str) -> Family:
    family, layers = family_of(config), declared_layers(config)
    what, known = f"{name} ({config.get('model_type')})", ", ".join(one.title for one in FAMILIES.values())
    if family is None:
        lack = "has an MTP head of a kind that can't be read here" if layers else "has no MTP head of a known kind"
        raise UserError(f"{what} {lack}. The kinds are {known}. Use draft=eagle3.")
    require((layers or 1) == 1, f"{what} has an MTP head of {layers} layers, and only one is known. Use draft=eagle3.")
    return family


def _require_usual(layer: Any, name: str) -> None:
    unusual = [f"{key}={getattr(layer, key)}" for key, one in _ONE_VALUE.items() if getattr(layer, key, one) != one]
    if (rope := layer.rope_parameters["rope_type"]) not in ROPE_TYPES:
        unusual.append(f"rope_type={rope}")
    require(not unusual, f"{name} has {', '.join(unusual)}, which MTP tuning doesn't support. Use draft=eagle3.")


def _model_config(config: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**copy.deepcopy(config))


def _layer_config(config: dict[str, Any]) -> Any:
    """Returns the text model's config, changed so that every layer is of the head's kind."""
    layer = _model_config(config).get_text_config()
    if getattr(layer, "layer_types", None):
        layer.layer_types = ["full_attention"] * layer.num_hidden_layers
    layer._attn_implementation = layer._experts_implementation = "eager"
    layer.attention_dropout = 0.0
    return layer
