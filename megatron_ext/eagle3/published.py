"""Reads drafts: our own, SpecForge's and speculators'."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_ext.eagle3.draft import Draft
from megatron_ext.eagle3.spec import ROPE_TYPES, DraftSpec, default_taps
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import read_json, require_version

FORMAT_VERSION = 1
_TAPS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")


def read_spec(folder: Path, target_layers: int | None = None) -> DraftSpec:
    """A draft that names no taps has the default ones for `target_layers`."""
    path = folder / "config.json"
    require(path.is_file(), f"{folder} has no config.json. Name an exported draft, such as a run's draft folder.")
    try:
        config = read_json(path)
        require_version(config.get("megatron_eagle_format", FORMAT_VERSION), FORMAT_VERSION, folder)
        return _spec(config, folder, target_layers)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is no EAGLE-3 config ({type(error).__name__}: {error}). Fetch it again.") from error


def read_draft(folder: Path, target_layers: int | None = None, embedding: Tensor | None = None) -> Draft:
    """In fp32, on the host. If the draft brings an embedding, it must be the target's `embedding`."""
    spec, tensors = read_spec(folder, target_layers), _tensors(folder)
    own, offsets = tensors.pop("embed_tokens.weight", None), tensors.pop("d2t", None)
    tensors.pop("t2d", None)
    if own is not None and embedding is not None:
        require(
            own.shape == embedding.shape
            and torch.allclose(own.bfloat16(), embedding.to("cpu", torch.bfloat16), rtol=0.02, atol=1e-4),
            f"{folder} has an embedding that is not the target's. Name the target that it was trained for.",
        )
    vocabulary = torch.arange(spec.vocab_size)
    if offsets is not None or spec.vocab_size < spec.target_vocab_size:
        vocabulary = _vocabulary(offsets, spec, folder)
    try:
        return Draft.from_weights(spec, vocabulary, {name: tensor.float() for name, tensor in tensors.items()})
    except RuntimeError as error:
        raise UserError(
            f"{folder} is not the one-layer Llama draft that its config describes: {one_line(error)}"
        ) from error


def _spec(config: dict[str, Any], folder: Path, target_layers: int | None) -> DraftSpec:
    speculators = config.get("speculators_model_type") == "eagle3"
    require(
        speculators or "eagle3" in str(config.get("architectures")).lower() or "draft_vocab_size" in config,
        f"{folder} is not an EAGLE-3 draft. draft.path names the draft, and target.name the model.",
    )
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
    taps = config.get(_TAPS) or [tap + 1 for tap in nested.get(_TAPS) or []] or default_taps(target_layers or 0)
    require(len(taps) == 3, f"{folder} has the taps {taps}, and the drafts here have three. Train a new one.")
    # vLLM takes a speculators draft that doesn't say so to norm before the residual.
    flags = {"norm_before_residual": speculators, **nested, **config}
    heads = layer["num_attention_heads"]
    return DraftSpec(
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
    paths = sorted(folder.glob("model*.safetensors"))
    require(paths, f"{folder} has no model.safetensors, and a pickled .bin can run code. Convert it to safetensors.")
    try:
        stored = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise UserError(f"The weights in {folder} are damaged ({error}). Fetch or export them again.") from error
    return {
        name.removeprefix("model.").replace("layers.0.", "midlayer."): tensor
        for name, tensor in stored.items()
        if not name.startswith("verifier_")  # speculators' copies of the target's norm and head.
    }


def _vocabulary(offsets: Tensor | None, spec: DraftSpec, folder: Path) -> Tensor:
    if offsets is None or offsets.shape != (spec.vocab_size,):
        raise UserError(f"{folder} has no d2t of {spec.vocab_size} entries, so its guesses can't be mapped to tokens.")
    ids = torch.arange(spec.vocab_size) + offsets.long()
    require(
        ids.min() >= 0 and ids.max() < spec.target_vocab_size and len(ids.unique()) == len(ids),
        f"The d2t of {folder} doesn't map to distinct tokens of the target. It must hold offsets, not ids.",
    )
    return ids
