"""A tiny Qwen3.5 as a maker ships one: trained on some text, and then its head, one step ahead on that text."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.mtp import add_tensors
from tests.support.ranks import ROOT
from tests.support.templates import CHATML, SPECIAL_TOKENS

_SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 512}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "mtp_num_hidden_layers": 1}
_SIZES |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}  # vLLM can then run it in fp32.
_ROWS, _LENGTH = 6, 96


def bundled_chats():
    """Shuffled, and with no prompt twice."""
    lines = (ROOT / "megatron_ext" / "data" / "bundled" / "train.jsonl").read_text().splitlines()
    chats = list({chat[0]["content"]: chat for chat in (json.loads(line)["messages"] for line in lines)}.values())
    return [chats[index] for index in torch.randperm(len(chats), generator=torch.Generator().manual_seed(0))]


def save_trained_target(folder, chats, steps):
    torch.manual_seed(0)
    tokenizer = _tokenizer_for(chats)
    rows = [row for row in tokenizer.apply_chat_template(chats, return_dict=False) if len(row) >= _LENGTH]
    text = torch.tensor([row[:_LENGTH] for row in rows])
    config = AutoConfig.for_model("qwen3_5_text", **_SIZES, eos_token_id=tokenizer.eos_token_id)
    model = AutoModelForCausalLM.from_config(config)
    _fit(model, lambda batch: model(text[batch], labels=text[batch], use_cache=False).loss, len(text), steps)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    add_tensors(folder, {f"mtp.{name}": weight for name, weight in _head_for(model, text, steps).state_dict().items()})
    return tokenizer


def _tokenizer_for(chats):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_SIZES["vocab_size"], special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator((message["content"] for chat in chats for message in chat), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML)


def _head_for(model, text, steps):
    body, hidden = model.model, _SIZES["hidden_size"]
    norms = {name: copy.deepcopy(body.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head = nn.ModuleDict(norms | {"fc": nn.Linear(2 * hidden, hidden, bias=False)})
    head["layers"] = nn.ModuleList([copy.deepcopy(body.layers[-1])])
    model.requires_grad_(False)
    states, embeddings = body(text[:, :-2], use_cache=False).last_hidden_state, body.embed_tokens(text[:, 1:-1])
    angles = body.rotary_emb(states, torch.arange(_LENGTH - 2).expand(3, 1, -1))

    def loss(batch):
        rows = head.fc(
            torch.cat([head.pre_fc_norm_embedding(embeddings[batch]), head.pre_fc_norm_hidden(states[batch])], -1)
        )
        logits = model.lm_head(head.norm(head.layers[0](rows, position_embeddings=angles)))
        return F.cross_entropy(logits.flatten(0, 1), text[batch, 2:].flatten())

    _fit(head, loss, len(text), steps)
    return head


def _fit(module, loss, rows, steps):
    optimizer = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * min((step + 1) / 10, 1 - step / steps)
        loss(torch.randint(rows, (_ROWS,))).backward()
        optimizer.step()
        optimizer.zero_grad()
