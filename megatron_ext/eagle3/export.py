"""Writes the one folder that the engines load, and checks it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from megatron_ext.eagle3.engine_form import UNUSED_TAP, served_taps, unused_tap, with_additions
from megatron_ext.eagle3.model import Eagle3Draft, unrolled_logits
from megatron_ext.eagle3.published import read_draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.publishing.families import SGLANG_GUESSES_THE_NUMBERING
from megatron_ext.publishing.folders import as_exported, exporting, require_same_draft
from megatron_ext.publishing.layer_config import layer_config, with_context
from megatron_ext.target.served import ServedTarget

_ANY_TARGET = ServedTarget("")


def export_draft(draft: Eagle3Draft, folder: Path, dtype: torch.dtype, target: ServedTarget = _ANY_TARGET) -> None:
    """Writes the draft. The folder appears only if decoding with the written draft matches this one's unroll."""
    served = with_context(draft.spec, target)
    weights = with_additions(draft.state_dict(), draft.spec)
    with exporting(draft, engine_config(served, dtype, target), folder, dtype, weights) as staged:
        check_export(as_exported(draft, dtype), served, staged)


def _sglang_taps(taps: list[int], target: ServedTarget) -> list[int]:
    as_inputs = target.architecture in SGLANG_GUESSES_THE_NUMBERING and taps[0] > 2
    return taps if as_inputs else [tap - 1 for tap in taps]


def engine_config(spec: Eagle3Spec, dtype: torch.dtype, target: ServedTarget) -> dict[str, Any]:
    taps, unused = served_taps(spec), unused_tap(spec)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        **layer_config(spec, dtype, target),
        "fc_norm": spec.fc_norm,
        "norm_output": spec.norm_output,
        "norm_before_fc": spec.norm_before_fc,
        "norm_before_residual": spec.norm_before_residual,
        # vLLM numbers layer inputs and reads the top-level key. SGLang numbers layer outputs and reads only the nested
        # key.
        "eagle_aux_hidden_state_layer_ids": taps,
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": _sglang_taps(taps, target),
            "norm_before_fc": spec.norm_before_fc,  # TensorRT-LLM looks only here.
        },
        **({UNUSED_TAP: unused} if unused else {}),
    }


@torch.no_grad()
def check_export(draft: Eagle3Draft, served: Eagle3Spec, folder: Path, context: int = 24, depth: int = 4) -> None:
    """Compares the written draft with this one on random tokens and hidden states, so it needs no target."""
    random = torch.Generator().manual_seed(0)
    depth = min(depth, draft.spec.window or depth)
    length = context + depth
    embedding = torch.randn(length, draft.spec.hidden_size, generator=random)
    aux_hidden_states = torch.randn(length, len(draft.spec.taps) * draft.spec.hidden_size, generator=random)
    tokens = torch.arange(length)
    expected = next(
        unrolled_logits(draft, embedding, tokens.numpy(), aux_hidden_states, np.array([context - 1]), depth)
    )[0]

    loaded = read_draft(folder)
    found = _decoded_logits(loaded, embedding, aux_hidden_states[:context])
    require_same_draft(found, expected, loaded.spec == served and torch.equal(loaded.vocabulary, draft.vocabulary))


def _decoded_logits(draft: Eagle3Draft, embeddings: Tensor, aux_hidden_states: Tensor) -> Tensor:
    """Decodes as an engine does, with a KV cache: the context in one pass, and then one token a pass.

    `embeddings` has a row for each token of the context and of the chain after it. Returns [depth, draft vocabulary].
    """
    positions = torch.arange(len(embeddings) - 1)
    distances = positions[:, None] - positions
    visible = (distances >= 0) & (distances < (draft.spec.window or len(positions)))
    features = draft.fc(draft.fc_inputs(aux_hidden_states))[None]
    cache, outputs = DynamicCache(), []
    for stop in range(len(aux_hidden_states), len(embeddings)):
        new = slice(cache.get_seq_length(), stop)
        output, features = draft(
            embeddings[None, 1:][:, new], features, positions[None, new], visible[None, new, :stop], cache
        )
        outputs.append(output[0, -1])
        features = features[:, -1:]
    return draft.lm_head(torch.stack(outputs))
