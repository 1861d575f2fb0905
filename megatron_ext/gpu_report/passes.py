"""Times the target's pass for a hybrid and for a mixture of experts, with random weights."""

import gc
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig

from megatron_ext.config import Config
from megatron_ext.gpu_report.jobs import logging_into
from megatron_ext.gpu_report.part import Journal
from megatron_ext.gpu_report.speed import timed
from megatron_ext.gpu_report.summary import EXPERTS, HYBRID
from megatron_ext.run.session import open_session
from megatron_ext.target.loading import random_target

_SHARE_OF_LAYERS = 4
"""Each model is built with a quarter of its layers, and its time is multiplied by four."""
_MODELS: dict[str, dict[str, Any]] = {
    HYBRID: {
        "model_type": "qwen3_5_text",
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32 // _SHARE_OF_LAYERS,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    EXPERTS: {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 48 // _SHARE_OF_LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 32}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TINY |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_VOCABULARY = 1024


def time_passes(journal: Journal) -> None:
    with open_session(Config()) as session:  # A session applies a real run's allocator and attention settings.
        for name, sizes in _MODELS.items():
            with journal.step(name) as result, logging_into(result, journal.scratch):
                result.update(_time_pass(sizes, session.world.device))
            gc.collect()


@torch.no_grad()
def _time_pass(sizes: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Times the exact pass, not the FP8 one. The target chooses its own path, as it does in a run."""
    on_gpu = device.type == "cuda"
    sizes, lengths = (sizes, [1024] * 8) if on_gpu else (sizes | _TINY, [16] * 2)
    config = AutoConfig.for_model(**sizes, vocab_size=_VOCABULARY, pad_token_id=0, initializer_range=0.008)
    dtype, kernels = (torch.bfloat16, "auto") if on_gpu else (torch.float32, "torch")
    target = random_target(config, device, dtype, [1, 2, 3], kernels)
    tokens = torch.randint(_VOCABULARY, (sum(lengths),), device=device)
    figures = timed(partial(target.read, tokens, lengths), lengths)
    kept = {key: figures[key] for key in ("tokens", "ms", "range_ms", "first_call_s")}
    return {"whole_model_ms": round(_SHARE_OF_LAYERS * figures["ms"]), **kept}
