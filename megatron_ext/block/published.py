"""Reads block drafters: our own, DeepSpec's, z-lab's, NeMo Automodel's and speculators', as vLLM would serve them."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_ext.block.model import BlockDraft
from megatron_ext.block.spec import BlockSpec
from megatron_ext.errors import require
from megatron_ext.publishing.config_keys import key_names
from megatron_ext.publishing.folders import assemble, brought, read_tensors, reading_config
from megatron_ext.publishing.layer_config import SLIDING, layers_of, read_shape

logger = logging.getLogger(__name__)

ARCHITECTURES = {
    "dspark": ("Qwen3DSparkModel", "DSparkDraftModel"),
    "dflash2": ("DFlash2DraftModel",),
    "dflash": ("DFlashDraftModel",),
}
"""The architectures of each method. An export uses the first. A name comes before any that it contains."""
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
"""These keys of DFlash 2's config are also fields of its spec."""
OWN_HEAD = "has_own_lm_head"
CONFIG_KEYS = key_names(
    f"""block_size mask_token_id target_layer_ids aux_hidden_state_layer_ids sample_from_anchor {OWN_HEAD} markov_rank
    markov_head_type enable_confidence_head confidence_head_with_markov use_swa swa_window_size causal is_causal
    sliding_window_non_causal eagle_aux_hidden_state_layer_ids"""
)


def method_of(config: dict[str, Any]) -> str | None:
    """Returns the method that the config names, or None.

    Matching by name lets a variant such as Domino be refused as what it is, and not mistaken for another method.
    """
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    return next((method for method in ARCHITECTURES if method in named), None)


def read_spec(folder: Path) -> BlockSpec:
    with reading_config(folder, "DSpark or DFlash") as config:
        return _spec(config, folder)


def read_draft(folder: Path, embedding: Tensor | None = None, head: Tensor | None = None) -> BlockDraft:
    """Reads the draft in fp32, on the host. `embedding` and `head` are the target's, which some trainers copy."""
    spec, tensors = read_spec(folder), read_tensors(folder)
    require(
        not (folder / "mask_embedding.pt").exists(),
        f"{folder} has its mask's embedding in a pickle, which can run code and is not opened. Train a new draft.",
    )
    copied_head = None if spec.own_head else tensors.pop("lm_head.weight", None)
    if any(spec.window_of(layer) is None for layer in spec.causal_layers) and _is_speculators(folder):
        logger.warning(
            "speculators lets a layer with no window see its whole block, but vLLM makes every layer of %s causal, and "
            'it is read so. If no layer has a window, set "sliding_window_non_causal": true in its config.json.',
            folder,
        )
    draft = assemble(BlockDraft, spec, tensors, embedding, folder)
    draft.brought_head = brought(copied_head, head, "head", folder)
    return draft


def _is_speculators(folder: Path) -> bool:
    with reading_config(folder, "DSpark or DFlash") as config:
        return "speculators_model_type" in config


def _spec(config: dict[str, Any], folder: Path) -> BlockSpec:
    layer, method = layers_of(config), str(method_of(config))
    keys = layer | config | (config.get("dflash_config") or {})
    kind = config.get("speculators_model_type") or config["architectures"][0]
    rank = keys["markov_rank"] if method == "dspark" else 0
    unsupported = {
        f"the architecture {kind}": kind not in (method, *ARCHITECTURES[method]),
        f"{layer.get('model_type')} layers": layer is config and layer.get("model_type", "qwen3") != "qwen3",
        f"a {keys.get('markov_head_type')} Markov head": bool(rank)
        and keys.get("markov_head_type", "vanilla") != "vanilla",
        "interleaved RoPE": not keys.get("is_neox_style", True),
        "scaled values": keys.get("attention_value_scale") is not None,
        "a first slot that predicts": method != "dspark" and bool(keys.get("sample_from_anchor")),
    }
    shape = read_shape(config, folder, unsupported)
    inputs = config.get("aux_hidden_state_layer_ids") or config.get("eagle_aux_hidden_state_layer_ids")
    taps = inputs or [output + 1 for output in keys["target_layer_ids"]]
    require(min(taps) > 0, f"{folder} reads the embedding as a hidden state, which is unsupported. Train a new draft.")
    anchor_predicts = method == "dspark" and keys.get("sample_from_anchor", layer is config)
    confidence = shape["hidden_size"] + (rank if keys.get("confidence_head_with_markov") else 0)
    return BlockSpec(
        **shape,
        **_attention(keys, layer["num_hidden_layers"], speculators_dflash=kind in ("dflash", "dflash2")),
        **(_dflash2_sizes(keys, shape, folder) if method == "dflash2" else {}),
        taps=sorted(taps),
        layers=layer["num_hidden_layers"],
        depth=keys["block_size"] - (not anchor_predicts),
        mask_token_id=range(shape["target_vocab_size"]).index(keys["mask_token_id"]),
        anchor_predicts=anchor_predicts,
        markov_rank=rank,
        confidence_inputs=confidence if method == "dspark" and keys.get("enable_confidence_head") else 0,
        own_head=shape["vocab_size"] < shape["target_vocab_size"] or bool(keys.get(OWN_HEAD)),
    )


def _dflash2_sizes(keys: dict[str, Any], shape: dict[str, Any], folder: Path) -> dict[str, Any]:
    sizes = {key: keys[key] for key in DFLASH2_KEYS}
    require(
        shape["vocab_size"] == shape["target_vocab_size"],
        f"{folder} has a pruned vocabulary, with which no engine serves DFlash 2. Train a new draft.",
    )
    if (
        not all(type(size) is int and size > 0 for size in sizes.values())
        or shape["hidden_size"] % sizes["conv_group_size"]
        or sizes["selector_top_k"] > shape["vocab_size"]
    ):
        raise ValueError(f"{sizes} must be positive, and fit the hidden size and the vocabulary")
    return sizes


def _attention(keys: dict[str, Any], count: int, speculators_dflash: bool) -> dict[str, Any]:
    """Returns the spec's attention fields. A windowed layer is causal, unless the config sets that for all layers."""
    layers, kinds = list(range(count)), keys.get("layer_types") or []
    marked = [layer for layer, kind in zip(layers, kinds, strict=False) if kind == SLIDING]
    sliding = marked or (layers if keys.get("use_swa") else [])
    said = not keys.get("sliding_window_non_causal", True) if speculators_dflash else keys.get("causal")
    causal = said if keys.get("is_causal") is None else keys["is_causal"]
    return {
        "window": (keys.get("swa_window_size") or keys["sliding_window"]) if sliding else None,
        "full_layers": [layer for layer in layers if sliding and layer not in sliding],
        "causal_layers": marked if causal is None else layers if causal else [],
    }
