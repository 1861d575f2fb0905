"""Reads and writes the part of a draft's `config.json` that describes its decoder layers, in transformers' keys."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_ext.drafting.layers import ROPE_TYPES
from megatron_ext.drafting.spec import DecoderSpec
from megatron_ext.errors import require
from megatron_ext.target.served import ServedTarget, context_factor

SLIDING, FULL = "sliding_attention", "full_attention"


def with_context[S: DecoderSpec](spec: S, target: ServedTarget) -> S:
    """Extends the spec's context to the target's.

    SGLang refuses a draft with a shorter one, which a warm start may have.
    """
    length = target.context_length or 0
    if spec.max_positions * context_factor(spec.rope) >= length:
        return spec
    rope = spec.rope
    if rope["rope_type"] in ("yarn", "llama3"):  # Without this key, their frequencies would follow the new length.
        rope = {"original_max_position_embeddings": spec.max_positions, **rope}
    return replace(spec, rope=rope, max_positions=math.ceil(length / context_factor(rope)))


def layer_config(spec: DecoderSpec, dtype: torch.dtype, target: ServedTarget) -> dict[str, Any]:
    scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
    window = {"sliding_window": spec.window, "use_sliding_window": True, "layer_types": [SLIDING] * spec.layers}
    return {
        # SGLang and TensorRT-LLM cast the tensors to this dtype, and then multiply them by the target's states.
        "dtype": target.dtype or str(dtype).removeprefix("torch."),
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.eps,
        "max_position_embeddings": spec.max_positions,
        "rope_parameters": spec.rope,
        "rope_theta": spec.rope["rope_theta"],
        "rope_scaling": None if spec.rope["rope_type"] == "default" else scaling,
        "vocab_size": spec.target_vocab_size,
        "draft_vocab_size": spec.vocab_size,
        "tie_word_embeddings": False,
        **(window if spec.window else {}),
    }


def read_shape(config: dict[str, Any], folder: Path, unsupported: dict[str, bool]) -> dict[str, Any]:
    """Reads the same fields from a config as `spec.shape_like` gives, except the window.

    `unsupported` maps further features to whether the draft has them, in which case it is refused.
    """
    layer = layers_of(config)
    rope = {
        "rope_theta": layer.get("rope_theta", 10_000.0),
        **(layer.get("rope_parameters") or layer.get("rope_scaling") or {}),
    }
    rope = {"rope_type": rope.pop("type", "default"), **rope}
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    unsupported = unsupported | {
        f"{rope['rope_type']} RoPE": rope["rope_type"] not in ROPE_TYPES,
        "partial RoPE": "partial_rotary_factor" in rope,
        f"the activation {layer.get('hidden_act')}": layer.get("hidden_act", "silu") != "silu",
    }
    for what, present in unsupported.items():
        require(not present, f"{folder} uses {what}, which the drafts here don't have. Train a new one.")
    heads = layer["num_attention_heads"]
    return {
        "hidden_size": layer["hidden_size"],
        "intermediate_size": layer["intermediate_size"],
        "heads": heads,
        "kv_heads": layer.get("num_key_value_heads") or heads,
        "head_dim": layer.get("head_dim") or layer["hidden_size"] // heads,
        "eps": layer.get("rms_norm_eps", 1e-6),
        "rope": rope,
        "max_positions": layer.get("max_position_embeddings", 2048),
        "target_vocab_size": layer["vocab_size"],
        "vocab_size": config.get("draft_vocab_size") or layer["vocab_size"],
    }


def layers_of(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of the config that describes the layers. speculators nests it under a key of its own."""
    return config["transformer_layer_config"] if config.get("speculators_model_type") else config
