"""Writes the one folder that vLLM and SGLang both load, and checks it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from megatron_ext.eagle3.draft import Draft
from megatron_ext.eagle3.published import FORMAT_VERSION, read_draft
from megatron_ext.eagle3.spec import DraftSpec
from megatron_ext.eagle3.speculation import DraftDecoder
from megatron_ext.eagle3.unroll import unrolled_logits
from megatron_ext.errors import require
from megatron_ext.files import staging, write_json

_OURS = {"config.json", "model.safetensors", "README.md"}


def export_draft(draft: Draft, folder: Path, dtype: torch.dtype) -> None:
    """The folder appears only if the draft read back from it decodes as this one unrolls."""
    foreign = sorted(path.name for path in folder.glob("*") if path.name not in _OURS)
    require(not foreign, f"{folder} holds {foreign[:3]}, which a new export would remove. Move that elsewhere.")
    spec, vocabulary = draft.spec, draft.vocabulary.cpu()
    weights = {name: weight.to("cpu", dtype) for name, weight in draft.state_dict().items()}
    broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
    require(not broken, f"The draft's {broken[:3]} are not finite in {dtype}. Export an earlier checkpoint.")
    maps = {}
    if spec.vocab_size < spec.target_vocab_size:  # For a whole vocabulary vLLM has nowhere to load them.
        maps["d2t"] = vocabulary - torch.arange(spec.vocab_size)
        maps["t2d"] = torch.zeros(spec.target_vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    with staging(folder) as staged:
        staged.mkdir()
        (staged / "model.safetensors").write_bytes(save(weights | maps, {"format": "pt"}))
        write_json(staged / "config.json", engine_config(spec, dtype))
        check_export(Draft.from_weights(spec, vocabulary, weights).float(), staged)


def engine_config(spec: DraftSpec, dtype: torch.dtype) -> dict[str, Any]:
    scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
    return {
        "megatron_eagle_format": FORMAT_VERSION,
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": str(dtype).removeprefix("torch."),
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
            "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in spec.taps],
        },
    }


@torch.no_grad()
def check_export(draft: Draft, folder: Path, context: int = 24, depth: int = 4) -> None:
    """Feeds both the same made-up tokens and taps, so it needs no target."""
    random = torch.Generator().manual_seed(0)
    length = context + depth
    embedding = torch.randn(length, draft.spec.hidden_size, generator=random)
    taps = torch.randn(length, 3 * draft.spec.hidden_size, generator=random)
    tokens = torch.arange(length)
    expected = next(unrolled_logits(draft, embedding, tokens.numpy(), taps, np.array([context - 1]), depth))[0]

    loaded = read_draft(folder)
    rows = DraftDecoder(loaded, embedding, 1)
    steps = [rows.read(tokens[None, 1 : context + 1], taps[None, :context])]
    for token in tokens[context + 1 :]:
        steps.append(rows.feed(token.view(1, 1), steps[-1][1][:, -1:]))
    found = torch.stack([loaded.lm_head(output[0, -1]) for output, _ in steps])
    error = float((found - expected).norm() / expected.norm())
    if not (error < 1e-3 and loaded.spec == draft.spec and torch.equal(loaded.vocabulary, draft.vocabulary)):
        raise RuntimeError(
            f"The exported draft is not the trained one (logits differ by {error:.1e}), so it was not published. "
            "This is a bug in megatron-eagle. The checkpoints are unharmed."
        )
