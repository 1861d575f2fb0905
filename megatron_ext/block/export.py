"""Writes the one folder that the engines load, and checks it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_ext.block.model import BlockDraft
from megatron_ext.block.objective import attention_within
from megatron_ext.block.plan import plan_sights
from megatron_ext.block.published import ARCHITECTURES, OWN_HEAD, read_draft
from megatron_ext.block.spec import BlockSpec
from megatron_ext.kernels.paths import TORCH
from megatron_ext.publishing.folders import as_exported, exporting, require_same_draft
from megatron_ext.publishing.layer_config import FULL, SLIDING, layer_config, with_context
from megatron_ext.target.served import ServedTarget


def export_draft(draft: BlockDraft, method: str, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
    """The folder appears only if the draft read back from it serves as this one trains."""
    served = with_context(draft.spec, target)
    with exporting(draft, engine_config(served, method, dtype, target), folder, dtype) as staged:
        check_export(as_exported(draft, dtype), served, staged)


def engine_config(spec: BlockSpec, method: str, dtype: torch.dtype, target: ServedTarget) -> dict[str, Any]:
    """It has no `eagle_config`, which in vLLM's V1 runner would replace the taps."""
    inputs = {"mask_token_id": spec.mask_token_id, "target_layer_ids": [tap - 1 for tap in spec.taps]}  # Outputs.
    config = {
        "architectures": [ARCHITECTURES[method][0]],
        "model_type": "qwen3",
        **layer_config(spec, dtype, target),
        "layer_types": [SLIDING if spec.window_of(layer) else FULL for layer in range(spec.layers)],
        "attention_bias": False,
        "block_size": spec.slots,
        "num_target_layers": target.layers,
        "dflash_config": inputs,
        # SGLang refuses an id that is not its tokenizer's for this name, which is <|MASK|> if left unsaid.
        "mask_token": f"<|token {spec.mask_token_id}|>",
        OWN_HEAD: spec.own_head,
    }
    if len(spec.causal_layers) in (0, spec.layers):  # Left unsaid, the layers with a window are the causal ones.
        config["is_causal"] = bool(spec.causal_layers)
    if method == "dflash":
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
    """Feeds both the same made-up tokens and taps, so it needs no target."""
    spec, random = draft.spec, torch.Generator().manual_seed(0)
    # Overlapping rows, so that a table as large as the target's takes no memory.
    embedding = torch.randn(spec.target_vocab_size + spec.hidden_size, generator=random).unfold(0, spec.hidden_size, 1)
    taps = torch.randn(length, len(spec.taps) * spec.hidden_size, generator=random)
    positions, anchors = torch.arange(length), np.array([2, length - 1])
    tokens, blocks = positions % spec.target_vocab_size, (torch.from_numpy(anchors), spec.depth)
    attend = attention_within(plan_sights(spec, 0 * anchors, anchors, spec.depth), TORCH)
    expected = draft(embedding, draft.fuse(taps, TORCH), positions, tokens, *blocks, attend)

    loaded = read_draft(folder)
    found = loaded.served_states(embedding, loaded.fuse(taps, TORCH), tokens, *blocks)
    heads = zip(
        [draft.vocabulary, *draft.heads().parameters()], [loaded.vocabulary, *loaded.heads().parameters()], strict=False
    )
    require_same_draft(found, expected, loaded.spec == served and all(torch.equal(*pair) for pair in heads))
