"""Tiny random targets of real families, with a byte-level tokenizer, and conversations for them."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from megatron_ext.target import loading
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.embedding_and_head import load_embedding_and_head
from megatron_ext.target.files import TargetFiles
from tests.support.answers import complete
from tests.support.templates import CHATML, SPECIAL_TOKENS

VOCAB_SIZE = 288  # Padded: the tokenizer has 268.
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": VOCAB_SIZE,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "pad_token_id": None,
}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {"rope_parameters": {**LLAMA3_ROPE, "original_max_position_embeddings": 64}},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 6},
    "phi3": {"partial_rotary_factor": 0.5},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 6, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": {"head_dim": 16, "sliding_window": 6},
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 6,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN,
    },
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 288,
        "hidden_size_per_layer_input": 4,
    },
    "llama4_text": {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 6},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.25},
}
LINEAR_ATTENTION = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
"""For two layers of qwen3_5_text."""


def byte_tokenizer(template=CHATML):
    alphabet = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def save_target(folder, family="llama", template=CHATML, seed=0, **changes):
    torch.manual_seed(seed)
    tokenizer = byte_tokenizer(template)
    settings = {**SIZES, **FAMILIES.get(family, {}), "eos_token_id": tokenizer.eos_token_id, **changes}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for name, parameter in model.named_parameters():
        if "norm" in name:  # So that a forgotten norm shows.
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def conversations(count, seed=0):
    """Ragged, and every third has two turns."""
    generator = random.Random(seed)

    def text(longest):
        return " ".join(
            generator.choices(["one", "two", "red", "fish", "blue", "sea"], k=generator.randint(1, longest))
        )

    return [
        {
            "source": ["even", "odd"][index % 2],
            "messages": [
                {"role": role, "content": f"{index} {text(3)}" if role == "user" else text(8)}
                for role in ["user", "assistant"] * (2 if index % 3 == 0 else 1)
            ],
        }
        for index in range(count)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def load_target(folder, taps, shards=1, kernels="torch", device="cpu", **settings):
    files = TargetFiles(TargetConfig(str(folder), **settings))
    return loading.load_target(files, load_embedding_and_head(files, torch.device(device)), taps, shards, kernels)


def greedy_rows(folder, questions, length):
    """As token ids, since a random model's bytes are no text."""
    tokenizer = byte_tokenizer()
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers = complete(load_target(folder, []), prompts, Sampling(length, set()), range(len(prompts)))
    return [
        {"input_ids": p + a, "loss_mask": [0] * len(p) + [1] * len(a)} for p, a in zip(prompts, answers, strict=True)
    ]
