"""Reads EAGLE-3 drafts in our own format, SpecForge's and speculators'."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.eagle3.engine_form import UNUSED_TAP, without_additions
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import Eagle3Spec, paper_taps
from megatron_ext.errors import require
from megatron_ext.publishing.folders import assemble, read_config, read_tensors, reading_config
from megatron_ext.publishing.layer_config import SLIDING, layers_of, read_shape

logger = logging.getLogger(__name__)

_TAPS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
CONFIG_KEYS = frozenset([_TAPS, *_FLAGS, UNUSED_TAP, "target_layer_ids", "layer_ids", "rope_is_neox_style"])


def is_eagle3(config: dict[str, Any]) -> bool:
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    # SpecForge's older configs are plain Llama configs, apart from `draft_vocab_size`.
    return "eagle3" in named or "draft_vocab_size" in config


def read_spec(folder: Path, target_layers: int | None = None) -> Eagle3Spec:
    """Reads the spec from `config.json`. A draft that names no layers gets the default taps for `target_layers`."""
    with reading_config(folder, "EAGLE-3") as config:
        require(is_eagle3(config), f"{folder} is not an EAGLE-3 draft.")
        return _spec(config, folder, target_layers)


def read_draft(
    folder: Path, target_layers: int | None = None, embedding: Tensor | None = None, head: Tensor | None = None
) -> Eagle3Draft:
    """Reads the draft as it was trained, in fp32 on the host.

    `embedding` and `head` are the target's. A draft that has no head gets a copy of the target's.
    """
    spec, config = read_spec(folder, target_layers), read_config(folder)
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in read_tensors(folder).items()}
    tensors = without_additions(tensors, spec, config.get(UNUSED_TAP))
    if "lm_head.weight" not in tensors and head is not None and spec.vocab_size == spec.target_vocab_size:
        tensors["lm_head.weight"] = head.detach().to("cpu", torch.float32, copy=True)
    draft = assemble(Eagle3Draft, spec, tensors, embedding, folder)
    if not layers_of(config).get("rope_is_neox_style", True):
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
    for weight in (w for name, w in draft.named_parameters() if name.endswith(("q_proj.weight", "k_proj.weight"))):
        weight.data = weight.unflatten(0, (-1, draft.spec.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2).clone()


def _named_taps(config: dict[str, Any]) -> list[int]:
    """Returns the config's taps as layer inputs. SpecForge's nested key and `target_layer_ids` number outputs."""
    nested = config.get("eagle_config") or {}
    outputs = nested.get(_TAPS) or config.get("target_layer_ids") or []
    return config.get(_TAPS) or [tap + 1 for tap in outputs] or nested.get("layer_ids") or []


def _spec(config: dict[str, Any], folder: Path, target_layers: int | None) -> Eagle3Spec:
    layer, nested = layers_of(config), config.get("eagle_config") or {}
    layers = layer.get("num_hidden_layers", 1)
    # NeMo Automodel leaves the target's layer count in the draft's config.
    if layers == target_layers and "megatron_eagle_format" not in config:
        layers = 1
    sliding = {kind == SLIDING for kind in (layer.get("layer_types") or [])[:layers]}
    unsupported = {
        "a window in only some layers": len(sliding) > 1,
        "no tapped states": nested.get("use_aux_hidden_state") is False,
    }
    # vLLM assumes norm_before_residual for a speculators draft that doesn't set it.
    flags = {"norm_before_residual": layer is not config, **nested, **config}
    taps = _named_taps(config) or paper_taps(target_layers or 0) or []
    require(taps, "The draft names no taps, and the three that engines then assume need a target of 7 layers or more.")
    return Eagle3Spec(
        **read_shape(config, folder, unsupported),
        **dict[str, Any]({flag: bool(flags.get(flag)) for flag in _FLAGS}),
        taps=sorted(tap for tap in taps if tap != config.get(UNUSED_TAP)),
        layers=layers,
        window=layer["sliding_window"] if True in sliding else None,
    )
