"""Random drafts, conversations and targets. One seed gives every part the same ones on the same device."""

import string
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.spec import DecoderSpec
from megatron_ext.eagle3.export import engine_config
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.gpu_report.cases import Case, Conversation
from megatron_ext.target.embedding_and_head import Head
from megatron_ext.target.served import ServedTarget

LLAMA_8B = Eagle3Spec(
    hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    eps=1e-5,
    rope={"rope_type": "default", "rope_theta": 5e5},
    max_positions=8192,
    target_vocab_size=128_256,
    vocab_size=32_000,
    taps=[2, 16, 29],
)
TINY = Eagle3Spec(
    hidden_size=64,
    intermediate_size=96,
    heads=2,
    kv_heads=1,
    head_dim=64,
    eps=1e-5,
    rope={"rope_type": "default", "rope_theta": 1e4},
    max_positions=1024,
    target_vocab_size=128,
    vocab_size=96,
    taps=[1, 2, 3],
)
_TINY_DECODER: dict[str, Any] = {field.name: getattr(TINY, field.name) for field in fields(DecoderSpec)}
_TINY_DECODER["vocab_size"] = TINY.target_vocab_size
DEFAULT_SHAPES: dict[str, Eagle3Spec | BlockSpec] = {
    "eagle3": replace(TINY, fc_norm=True, norm_output=True),
    "dspark": BlockSpec(
        **_TINY_DECODER,
        anchor_predicts=True,
        mask_token_id=0,
        markov_rank=16,
        confidence_inputs=TINY.hidden_size + 16,
    ),
}
"""Tiny drafts with the parts that a default run gives them."""
_SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def random_case(spec: Eagle3Spec, device: str, dtype: torch.dtype) -> Case:
    torch.manual_seed(0)
    vocabulary = torch.randperm(spec.target_vocab_size)[: spec.vocab_size].sort().values
    with torch.device(device):
        weights = Eagle3Draft(spec, vocabulary).state_dict()
        embedding, head = torch.randn(2, spec.target_vocab_size, spec.hidden_size, dtype=dtype)
    for weight in weights.values():
        if weight.ndim == 1:  # Random norm weights make a forgotten norm show.
            weight.uniform_(0.5, 1.5)
    # SpecForge drops a token whose top choice is outside the draft's vocabulary, so the head avoids such choices.
    scales = torch.full((len(head), 1), 0.1).index_fill(0, vocabulary, 2.0) / spec.hidden_size**0.5
    head = head * scales.to(device, dtype)
    weights = {name: weight.to(dtype) for name, weight in weights.items()}
    config = engine_config(spec, dtype, ServedTarget("made up"))
    return Case(asdict(spec), config, weights, vocabulary, embedding, head, device, dtype)


def random_conversations(case: Case, lengths: Sequence[int]) -> list[Conversation]:
    """Returns random conversations whose last three quarters are supervised."""
    torch.manual_seed(len(lengths))
    (vocab_size, hidden), conversations = case.head.shape, []
    for length in lengths:
        tokens, mask = torch.randint(vocab_size, (length,)), torch.arange(length) >= max(length // 4, 1)
        aux_hidden_states, final = (
            torch.randn(length, n * hidden, device=case.device, dtype=case.dtype) for n in (3, 1)
        )
        conversations.append(Conversation(tokens, mask, aux_hidden_states, final, Head(case.head).top_tokens(final)))
    return conversations


def target_config(spec: Eagle3Spec, layers: int) -> LlamaConfig:
    return LlamaConfig(
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        rope_parameters=dict(spec.rope),
        max_position_embeddings=spec.max_positions,
        vocab_size=spec.target_vocab_size,
        initializer_range=0.6 / spec.hidden_size**0.5,
    )


def save_tiny_target(folder: Path) -> Path:
    """Saves a Llama that reads and writes single characters, and never chooses a special token."""
    characters = string.ascii_letters + string.digits + " \n.?"
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_SPECIAL_TOKENS[1], chat_template=_TEMPLATE)
    config = target_config(TINY, layers=4)
    config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[len(string.ascii_letters) :] = 0
    model.lm_head.weight.data *= 10  # A confident target lets a few steps teach the draft something.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
