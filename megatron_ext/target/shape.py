"""Describes a target as an engine runs it, for the estimates of its time and memory there."""

from typing import Any

from megatron_ext.hardware.roofline import Attention, ModelShape
from megatron_ext.target.files import TargetFiles, attention_layers, head_dim_of
from megatron_ext.target.size import measure

_QUANTISED_BYTES = {"fp8": 1, "fbgemm_fp8": 1, "mxfp4": 17 / 32}
"""The bytes for a parameter, with its share of the scales, in the formats whose config names no number of bits."""


def shape_of(files: TargetFiles, device_type: str) -> ModelShape:
    size, item = measure(files), files.dtype(device_type).itemsize
    kinds = getattr(files.config, "layer_types", None)
    attention = [
        Attention(
            query_width=layer.num_attention_heads * head_dim_of(layer),
            cached_bytes=item * _cached_values(layer),
            window=_window(layer, kinds[place] if kinds else None),
        )
        for place, layer in attention_layers(files.model_config).items()
    ]
    return ModelShape(
        layers=size.layers,
        dense=size.active - size.active_experts,
        head=size.head,
        attention=tuple(attention),
        experts=size.experts,
        chosen_fraction=size.active_experts / size.experts if size.experts else 0.0,
        weight_bytes=quantised_bytes(files.model_config) or item,
        head_bytes=item,
    )


def quantised_bytes(config: Any) -> float | None:
    """Returns the bytes of a layer's parameter in a quantised checkpoint, or None if it isn't one of a known format."""
    stated = getattr(config, "quantization_config", None) or {}
    groups = [group.get("weights") or {} for group in (stated.get("config_groups") or {}).values()]
    bits = [stated.get("bits"), *(group.get("num_bits") for group in groups)]
    bits += [width for width in (4, 8) if stated.get(f"load_in_{width}bit")]
    bits += [width for width in (4, 8) if f"FP{width}" in str(stated.get("quant_algo"))]
    if any(bits):
        return max(filter(None, bits)) / 8
    return _QUANTISED_BYTES.get(stated.get("quant_method", ""))


def _cached_values(layer: Any) -> int:
    """Returns the elements that a layer caches for a token. For latent attention, that is the latent and RoPE's key."""
    if latent := getattr(layer, "kv_lora_rank", None):
        return latent + layer.qk_rope_head_dim
    return 2 * (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads) * head_dim_of(layer)


def _window(layer: Any, kind: str | None) -> int | None:
    if kind == "chunked_attention":
        return layer.attention_chunk_size
    return getattr(layer, "sliding_window", None) if kind in (None, "sliding_attention") else None
