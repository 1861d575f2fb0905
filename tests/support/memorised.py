"""Tiny targets that have memorised real-looking answers, under real models' templates."""

import json
import re

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from megatron_ext import api
from megatron_ext.run.corpus import tokenised
from megatron_ext.run.session import open_session
from tests.support.real_templates import SPECIAL, answers_in, tokenizer_for

HIDDEN_SIZE = 256


def letter_by_letter(tokenizer, text):
    """Tokens that spell the text, but not those that tokenising it gives."""
    pieces = re.findall(f"{SPECIAL}|(?s:.)", text)
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]


def save_memorising_target(folder, name, exchanges, **generation_config):
    """`exchanges` are (prompt, answer) in token ids. The layers are random, and the head is solved for."""
    torch.manual_seed(0)
    tokenizer = tokenizer_for(name)
    sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, initializer_range=0.1, **sizes)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    states = [model.model(torch.tensor([p + a])).last_hidden_state[0, len(p) - 1 : -1] for p, a in exchanges]
    wanted = torch.tensor([token for _, answer in exchanges for token in answer])
    assert len(wanted) < HIDDEN_SIZE
    logits = 30.0 * torch.nn.functional.one_hot(wanted, len(tokenizer))
    model.lm_head.weight.copy_((torch.cat(states).double().pinverse() @ logits.double()).T)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.eos_token_id} | generation_config)
    )
    return folder


def generated_rows(*overrides):
    return [json.loads(line) for line in api.generate(api.load_config(overrides)).read_bytes().splitlines()]


def trained_answers(*overrides):
    """Each answer that training would see, after its prompt's tokens; and the corpus's manifest."""
    with open_session(api.load_config(overrides)) as session:
        corpus, tokenizer = tokenised(session), session.files.tokenizer
    return answers_in(corpus, tokenizer), corpus.manifest
