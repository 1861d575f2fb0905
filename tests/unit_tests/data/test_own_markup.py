"""Targets whose tags, tool calls and tokenizers are like no others in the tests."""

import json

import pytest
from transformers import AutoTokenizer

from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.records import BadRecord
from tests.support.real_templates import (
    FOLDER,
    NAMES,
    answers_in,
    assistant,
    cases,
    chat_for,
    encode,
    family_of,
    found_answers,
    tokenizer_for,
    user,
)
from tests.support.targets import byte_tokenizer
from tests.support.templates import CHATML

END = "<|im_end|>"
TAGS = [("<mm:think>", "</mm:think>"), ("◁think▷", "◁/think▷"), ("<|START_IDEA|>", "<|STOP_IDEA|>"), ("[R]", "[/R]")]
# What a template writes before an answer's content. Each one's prompt opens the thought.
STYLES = {
    "closes an empty thought": "{{ 'OPEN' ~ m.reasoning_content if m.reasoning_content }}CLOSE",
    "gives an empty block": "OPEN{{ m.reasoning_content }}CLOSE",
    "gives no empty block": "{{ 'OPEN' ~ m.reasoning_content ~ 'CLOSE' if m.reasoning_content }}",
    "omits the opening": "{{ m.reasoning_content ~ 'CLOSE' if m.reasoning_content }}",
    "drops every thought": "CLOSE",
}


def answers(chat, *messages, **fields):
    return [text for _, text in answers_in(encode(chat, {"messages": list(messages), **fields}), chat.tokenizer)]


@pytest.mark.parametrize("added", [True, False])
@pytest.mark.parametrize(("opening", "closing"), TAGS)
@pytest.mark.parametrize("style", STYLES)
def test_a_thought_is_trained_on_as_it_was_written_whatever_its_tags(style, opening, closing, added):
    thought = f"{{% if m.role == 'assistant' %}}{STYLES[style]}{{% endif %}}"
    template = CHATML.replace("{{ m.content }}", thought + "{{ m.content }}").replace("assistant\n", "assistant\nOPEN")
    tokenizer = byte_tokenizer(template.replace("OPEN", opening).replace("CLOSE", closing))
    tokenizer.add_tokens([opening, closing] if added else [])
    chat, written = ChatFormat(tokenizer, DataConfig()), f"It halves.{closing}No."
    for answer in (assistant(written), assistant(opening + written), assistant("No.", "It halves.")):
        assert answers(chat, user("Odd?"), answer, user("And 6?"), answer) == [written + END] * 2
    for answer in (assistant("Try 3"), assistant(None, "Try 3")):
        assert answers(chat, user("Odd?"), answer, finish_reason="length") == ["Try 3"]


def renamed(text):
    return text.replace("<think>", "<mm:idea>").replace("</think>", "</mm:idea>")


def tokenizer_with_other_tags(name):
    real = tokenizer_for(name)
    tokenizer = byte_tokenizer(renamed(real.chat_template))
    tokenizer.add_tokens([renamed(token) for token in real.get_added_vocab()])
    tokenizer.bos_token, tokenizer.eos_token = real.bos_token, real.eos_token
    return tokenizer


@pytest.mark.parametrize("name", [name for name in NAMES if "think>" in (FOLDER / f"{name}.jinja").read_text("utf-8")])
def test_renaming_a_real_templates_tags_changes_nothing_else(name):
    def texts(chat, record):
        found = found_answers(chat, record)
        return found and [renamed(text) for _, text in found[0]]

    real, other = chat_for(name), ChatFormat(tokenizer_with_other_tags(name), DataConfig())
    for case, record in cases(family_of(name)).items():
        if len(record["messages"]) < 5:
            assert texts(other, json.loads(renamed(json.dumps(record)))) == texts(real, record), case


def test_a_call_that_is_written_by_its_id():
    calls = "{% for c in m.tool_calls or [] %}<call>{{ c.id }}<with>{{ c.function.arguments | tojson }}{% endfor %}"
    chat = ChatFormat(byte_tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)), DataConfig())

    def calling(call_id):
        return assistant(None, tool_calls=[{"id": call_id, "function": {"name": "tide", "arguments": '{"day": 3}'}}])

    assert answers(chat, user("When?"), calling("functions.tide:0")) == ['<call>functions.tide:0<with>{"day": 3}' + END]
    for not_the_models in ("call_81f2", None):
        with pytest.raises(BadRecord, match="nor an id that holds it"):
            answers(chat, user("When?"), calling(not_the_models))


OWN_TOKENIZER = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(code): code for code in range(128)} | self.added_tokens_encoder
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def test_a_tokenizer_that_is_python_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_letters.Letters", None]}, "chat_template": CHATML}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": END}))

    def chat_with(code):
        (tmp_path / "tokenization_letters.py").write_text(code)
        return ChatFormat(AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True), DataConfig())

    chat = chat_with(OWN_TOKENIZER)
    assert answers(chat, user("a"), assistant("b c"), user("d"), assistant("e")) == ["b c" + END, "e" + END]
    assert answers_in(encode(chat, {"text": "abc"}), chat.tokenizer) == [([ord("a")], "bc")]
    assert chat.fingerprint == chat_with(OWN_TOKENIZER).fingerprint
    assert chat.fingerprint != chat_with(OWN_TOKENIZER.replace("list(text)", "list(text.lower())")).fingerprint
