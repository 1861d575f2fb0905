"""The shapes of models that are too large to download, as their config.json files give them."""

import json
from pathlib import Path

from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from tests.support.targets import byte_tokenizer

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": False}
SHAPES = {
    "qwen3-8b": _QWEN3
    | {"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3-30b-a3b": _QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3-235b-fp8": _QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_attention_heads": 64, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
    | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
    "llama-70b": {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072},
}


def save_config(name, folder, **changes):
    """Writes the model's config.json, and no weights, and returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return folder


def files_of(name, folder, **changes):
    return TargetFiles(TargetConfig(name=str(save_config(name, folder, **changes))))


def save_with_tokenizer(name, folder):
    """Writes all that a dry run reads."""
    byte_tokenizer().save_pretrained(save_config(name, folder))
    return folder
