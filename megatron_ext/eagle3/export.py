"""Writes the one folder that the engines load, and checks it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_ext.drafting.folders import exporting
from megatron_ext.drafting.served import ServedTarget, context_factor
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.published import read_draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.eagle3.ttt import unrolled_logits
from megatron_ext.serving.families import SGLANG_GUESSES_THE_NUMBERING

_ANY_TARGET = ServedTarget("")


def export_draft(draft: Eagle3Draft, folder: Path, dtype: torch.dtype, target: ServedTarget = _ANY_TARGET) -> None:
    """The folder appears only if the draft read back from it decodes as this one unrolls."""
    served = _with_context(draft.spec, target.context_length or 0)
    with exporting(draft, engine_config(served, dtype, target), folder, dtype) as staged:
        rounded = {name: weight.to("cpu", dtype).float() for name, weight in draft.state_dict().items()}
        check_export(Eagle3Draft.from_weights(draft.spec, draft.vocabulary.cpu(), rounded), served, staged)


def _with_context(spec: Eagle3Spec, length: int) -> Eagle3Spec:
    """SGLang refuses a draft with a shorter context than the target's, such as a warm start may bring."""
    if spec.max_positions * context_factor(spec.rope) >= length:
        return spec
    rope = spec.rope
    if rope["rope_type"] in ("yarn", "llama3"):  # Without this key, their frequencies would follow the new length.
        rope = {"original_max_position_embeddings": spec.max_positions, **rope}
    return replace(spec, rope=rope, max_positions=math.ceil(length / context_factor(rope)))


def _sglang_taps(taps: list[int], target: ServedTarget) -> list[int]:
    as_inputs = target.architecture in SGLANG_GUESSES_THE_NUMBERING and taps[0] > 2
    return taps if as_inputs else [tap - 1 for tap in taps]


def engine_config(spec: Eagle3Spec, dtype: torch.dtype, target: ServedTarget) -> dict[str, Any]:
    scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        # SGLang and TensorRT-LLM cast the tensors to this, and then multiply them by the target's states.
        "dtype": target.dtype or str(dtype).removeprefix("torch."),
        "num_hidden_layers": 1,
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
        "fc_norm": spec.fc_norm,
        "norm_output": spec.norm_output,
        "norm_before_fc": spec.norm_before_fc,
        "norm_before_residual": spec.norm_before_residual,
        # vLLM counts layer inputs and reads the first. SGLang counts layer outputs and reads only the second.
        "eagle_aux_hidden_state_layer_ids": spec.taps,
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": _sglang_taps(spec.taps, target),
            "norm_before_fc": spec.norm_before_fc,  # TensorRT-LLM looks only here.
        },
    }


@torch.no_grad()
def check_export(draft: Eagle3Draft, served: Eagle3Spec, folder: Path, context: int = 24, depth: int = 4) -> None:
    """Feeds both the same made-up tokens and taps, so it needs no target."""
    random = torch.Generator().manual_seed(0)
    length = context + depth
    embedding = torch.randn(length, draft.spec.hidden_size, generator=random)
    taps = torch.randn(length, len(draft.spec.taps) * draft.spec.hidden_size, generator=random)
    tokens = torch.arange(length)
    expected = next(unrolled_logits(draft, embedding, tokens.numpy(), taps, np.array([context - 1]), depth))[0]

    loaded = read_draft(folder)
    decoder = loaded.decoder(embedding, 1)
    decoder.read(tokens[None, 1 : context + 1], taps[None, :context])
    found = decoder.forced_logits(tokens[None, context + 1 :])[0]
    error = float((found - expected).norm() / expected.norm())
    if not (error < 1e-3 and loaded.spec == served and torch.equal(loaded.vocabulary, draft.vocabulary)):
        raise RuntimeError(
            f"The exported draft is not the trained one (logits differ by {error:.1e}), so it was not published. "
            "This is a bug in megatron-eagle. The checkpoints are unharmed."
        )
