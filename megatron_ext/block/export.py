"""Writes the one folder that the engines load, and checks it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_ext.block.model import BlockDraft
from megatron_ext.block.objective import attention_within
from megatron_ext.block.plan import plan_visibility
from megatron_ext.block.published import ARCHITECTURES, DFLASH2_KEYS, OWN_HEAD, read_draft
from megatron_ext.block.spec import BlockSpec
from megatron_ext.kernels.paths import TORCH
from megatron_ext.publishing.folders import as_exported, exporting, require_same_draft
from megatron_ext.publishing.layer_config import FULL, SLIDING, layer_config, with_context
from megatron_ext.target.served import ServedTarget


def export_draft(draft: BlockDraft, method: str, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
    """Writes the draft. The folder appears only if serving the written draft matches this one's training pass."""
    served = with_context(draft.spec, target)
    with exporting(draft, engine_config(served, method, dtype, target), folder, dtype) as staged:
        check_export(as_exported(draft, dtype), served, staged)


def engine_config(spec: BlockSpec, method: str, dtype: torch.dtype, target: ServedTarget) -> dict[str, Any]:
    """Returns the `config.json`. It has no `eagle_config`, which would override the taps in vLLM's V1 runner."""
    # `target_layer_ids` numbers layer outputs.
    inputs = {"mask_token_id": spec.mask_token_id, "target_layer_ids": [tap - 1 for tap in spec.taps]}
    if method == "dflash2":
        inputs |= {key: getattr(spec, key) for key in DFLASH2_KEYS}
    config = {
        "architectures": [ARCHITECTURES[method][0]],
        "model_type": "qwen3",
        **layer_config(spec, dtype, target),
        "layer_types": [SLIDING if spec.window_of(layer) else FULL for layer in range(spec.layers)],
        "attention_bias": False,
        "block_size": spec.slots,
        "num_target_layers": target.layers,
        "dflash_config": inputs,
        # SGLang refuses a mask id that differs from its tokenizer's id for this name, which defaults to <|MASK|>.
        "mask_token": f"<|token {spec.mask_token_id}|>",
        OWN_HEAD: spec.own_head,
    }
    # Without `is_causal`, the engines make the layers with a window causal.
    if len(spec.causal_layers) in (0, spec.layers):
        config["is_causal"] = bool(spec.causal_layers)
    if method != "dspark":
        return config
    return {
        **config,
        **inputs,
        "sample_from_anchor": spec.anchor_predicts,
        "markov_rank": spec.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": spec.confidence_inputs > 0,
        "confidence_head_with_markov": spec.confidence_inputs > spec.hidden_size,
    }


@torch.no_grad()
def check_export(draft: BlockDraft, served: BlockSpec, folder: Path, length: int = 24) -> None:
    """Compares the written draft with this one on random tokens and hidden states, so it needs no target."""
    spec, random = draft.spec, torch.Generator().manual_seed(0)
    # The rows overlap in memory, so that a table as large as the target's takes almost none.
    embedding = torch.randn(spec.target_vocab_size + spec.hidden_size, generator=random).unfold(0, spec.hidden_size, 1)
    aux_hidden_states = torch.randn(length, len(spec.taps) * spec.hidden_size, generator=random)
    positions, anchors = torch.arange(length), np.array([2, length - 1])
    tokens, blocks = positions % spec.target_vocab_size, (torch.from_numpy(anchors), spec.depth)
    attend = attention_within(plan_visibility(spec, 0 * anchors, anchors, spec.depth), TORCH)
    expected = draft(embedding, draft.fuse(aux_hidden_states, TORCH), positions, tokens, *blocks, attend)

    loaded = read_draft(folder)
    found = loaded.served_states(embedding, loaded.fuse(aux_hidden_states, TORCH), tokens, *blocks)
    tensors = zip([draft.vocabulary, *draft.parameters()], [loaded.vocabulary, *loaded.parameters()], strict=False)
    require_same_draft(found, expected, loaded.spec == served and all(torch.equal(*pair) for pair in tensors))
