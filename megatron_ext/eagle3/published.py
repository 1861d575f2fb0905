"""Reads drafts: our own, SpecForge's and speculators'."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.drafting.folders import read_config, read_tensors
from megatron_ext.drafting.layers import ROPE_TYPES
from megatron_ext.drafting.vocabulary import read_vocabulary
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import TAP_COUNT, Eagle3Spec, default_taps
from megatron_ext.errors import UserError, one_line, require

logger = logging.getLogger(__name__)

_TAPS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")


def is_eagle3(config: dict[str, Any]) -> bool:
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    # SpecForge's older configs are plain Llama ones but for the draft's vocabulary.
    return "eagle3" in named or "draft_vocab_size" in config


def read_spec(folder: Path, target_layers: int | None = None) -> Eagle3Spec:
    """A draft that names no taps has the default ones for `target_layers`."""
    config, path = read_config(folder), folder / "config.json"
    require(is_eagle3(config), f"{folder} is not an EAGLE-3 draft.")
    try:
        return _spec(config, folder, target_layers)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is no EAGLE-3 config ({type(error).__name__}: {error}). Fetch it again.") from error


def read_draft(
    folder: Path, target_layers: int | None = None, embedding: Tensor | None = None, head: Tensor | None = None
) -> Eagle3Draft:
    """In fp32, on the host, as it was trained. `embedding` and `head` are the target's.

    If the draft brings an embedding, it must be that one. If it brings no head, it gets a copy of that one.
    """
    spec, tensors = read_spec(folder, target_layers), _tensors(folder)
    own, offsets = tensors.pop("embed_tokens.weight", None), tensors.pop("d2t", None)
    tensors.pop("t2d", None)
    if own is not None and embedding is not None:
        require(
            own.shape == embedding.shape
            and torch.allclose(own.bfloat16(), embedding.to("cpu", torch.bfloat16), rtol=0.02, atol=1e-4),
            f"{folder} has an embedding that is not the target's. Name the target that it was trained for.",
        )
    if "lm_head.weight" not in tensors and head is not None and spec.vocab_size == spec.target_vocab_size:
        tensors["lm_head.weight"] = head.detach().to("cpu", torch.float32, copy=True)
    vocabulary = read_vocabulary(offsets, spec, folder)
    try:
        draft = Eagle3Draft.from_weights(spec, vocabulary, {name: tensor.float() for name, tensor in tensors.items()})
    except RuntimeError as error:
        raise UserError(
            f"{folder} is not the one-layer Llama draft that its config describes: {one_line(error)}"
        ) from error
    config = read_config(folder)
    if not config.get("transformer_layer_config", config).get("rope_is_neox_style", True):
        _pair_by_halves(draft)
        logger.warning(
            "%s has rope_is_neox_style=false, and is read so. SGLang serves it so, but vLLM ignores that key and will "
            "accept less. A draft trained from it suits both.",
            folder,
        )
    if not config.get(_TAPS) and _named_taps(config):
        logger.warning(
            "%s names its taps where not every engine looks, so vLLM may serve others than those used here. "
            'To serve these, add "%s": %s at the top level of its config.json.',
            *(folder, _TAPS, spec.taps),
        )
    return draft


@torch.no_grad()
def _pair_by_halves(draft: Eagle3Draft) -> None:
    """Turns a draft whose RoPE pairs neighbouring channels into an equal one that pairs a head's two halves."""
    attention = draft.midlayer.self_attn
    for weight in (attention.q_proj.weight, attention.k_proj.weight):
        weight.data = weight.unflatten(0, (-1, draft.spec.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2).clone()


def _named_taps(config: dict[str, Any]) -> list[int]:
    """As layer inputs. SpecForge's nested key and `target_layer_ids` count layer outputs."""
    nested = config.get("eagle_config") or {}
    outputs = nested.get(_TAPS) or config.get("target_layer_ids") or []
    return config.get(_TAPS) or [tap + 1 for tap in outputs] or nested.get("layer_ids") or []


def _spec(config: dict[str, Any], folder: Path, target_layers: int | None) -> Eagle3Spec:
    speculators = config.get("speculators_model_type") == "eagle3"
    layer = config["transformer_layer_config"] if speculators else config
    nested = config.get("eagle_config") or {}
    rope = {
        "rope_theta": layer.get("rope_theta", 10_000.0),
        **(layer.get("rope_parameters") or layer.get("rope_scaling") or {}),
    }
    rope = {"rope_type": rope.pop("type", "default"), **rope}
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    unsupported = {
        f"{rope['rope_type']} RoPE": rope["rope_type"] not in ROPE_TYPES,
        "partial RoPE": "partial_rotary_factor" in rope,
        f"the activation {layer.get('hidden_act')}": layer.get("hidden_act", "silu") != "silu",
        "sliding-window attention": "sliding_attention" in (layer.get("layer_types") or []),
        "no tapped states": nested.get("use_aux_hidden_state") is False,
    }
    for what, present in unsupported.items():
        require(not present, f"{folder} uses {what}, which the drafts here don't have. Train a new one.")
    taps = _named_taps(config) or default_taps(target_layers or 0)
    require(
        len(taps) == TAP_COUNT, f"{folder} has the taps {taps}, and the drafts here have {TAP_COUNT}. Train a new one."
    )
    # vLLM takes a speculators draft that doesn't say so to norm before the residual.
    flags = {"norm_before_residual": speculators, **nested, **config}
    heads = layer["num_attention_heads"]
    return Eagle3Spec(
        hidden_size=layer["hidden_size"],
        intermediate_size=layer["intermediate_size"],
        heads=heads,
        kv_heads=layer.get("num_key_value_heads") or heads,
        head_dim=layer.get("head_dim") or layer["hidden_size"] // heads,
        eps=layer.get("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=layer.get("max_position_embeddings", 2048),
        target_vocab_size=layer["vocab_size"],
        vocab_size=config.get("draft_vocab_size") or layer["vocab_size"],
        taps=sorted(taps),
        **{flag: bool(flags.get(flag)) for flag in _FLAGS},
    )


def _tensors(folder: Path) -> dict[str, Tensor]:
    return {
        name.removeprefix("model.").replace("layers.0.", "midlayer."): tensor
        for name, tensor in read_tensors(folder).items()
        if not name.startswith("verifier_")  # speculators' copies of the target's norm and head.
    }
