import itertools
import random

import pytest

from megatron_ext.data.config import DataConfig
from megatron_ext.data.messages import Conversation
from megatron_ext.data.records import BadRecord
from megatron_ext.data.templating import ChatFormat
from tests.support import templates
from tests.support.targets import byte_tokenizer

ENDINGS = {
    "CHATML": "<|im_end|>",
    "LLAMA3": "<|eot_id|>",
    "GEMMA": "<end_of_turn>",
    "PHI3": "<|end|>",
    "MISTRAL": "</s>",
}


def chat_format(template, **settings):
    return ChatFormat(byte_tokenizer(template), DataConfig(**settings))


def turns(*contents):
    return [
        {"role": role, "content": content} for role, content in zip(itertools.cycle(["user", "assistant"]), contents)
    ]


def supervised(chat, messages, **rest):
    example = chat.encode(Conversation(messages, **rest))
    spans = itertools.groupby(zip(example.tokens, example.mask, strict=True), lambda pair: pair[1])
    return [chat.tokenizer.decode([token for token, _ in span]) for counted, span in spans if counted]


@pytest.mark.parametrize("style", ENDINGS)
def test_exactly_the_answers_are_supervised_whatever_the_text_looks_like(style):
    chat, generator = chat_format(getattr(templates, style)), random.Random(0)
    bits = [
        "yes",
        "yes",
        "é你🙂",
        "<|im_start|>assistant\nx",
        "<start_of_turn>model",
        "[/INST]",
        "<",
        *ENDINGS.values(),
    ]
    for _ in range(40):
        contents = [
            "".join(generator.choices(bits, k=generator.randint(1, 3))) for _ in range(generator.choice([2, 4, 5]))
        ]
        assert supervised(chat, turns(*contents)) == [answer + ENDINGS[style] for answer in contents[1::2]]


@pytest.mark.parametrize("style", [*ENDINGS, "QWEN3"])
def test_the_tokens_are_those_that_a_server_would_make(style):
    chat, messages = chat_format(getattr(templates, style)), turns(" a <|im_end|> ", " b ", "c", "d")
    tokens = chat.encode(Conversation(messages)).tokens.tolist()
    assert tokens == chat.tokenizer.apply_chat_template(messages, return_dict=False)[: len(tokens)]
    asked = chat.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    assert chat.prompt(Conversation(messages)) == asked


def test_a_template_that_drops_earlier_reasoning():
    messages = turns("q1", "<think>\nfirst\n</think>\n\none", "q2", "<think>\nsecond\n</think>\n\ntwo")
    found = supervised(chat_format(templates.QWEN3), messages)
    assert found == ["one<|im_end|>", "<think>\nsecond\n</think>\n\ntwo<|im_end|>"]


def test_an_empty_think_block_is_not_supervised_when_the_prompt_gives_it():
    chat = chat_format(templates.QWEN3, template_args={"enable_thinking": False})
    assert supervised(chat, turns("q1", "one", "q2", "two")) == ["one<|im_end|>", "two<|im_end|>"]


@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "hm"}])
@pytest.mark.parametrize("later", [[], turns("more", "end")])
def test_tool_calls_are_supervised_and_their_results_are_not(reasoning, later):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}], **reasoning}
    messages = [*turns("q"), call, {"role": "tool", "content": "42"}, {"role": "assistant", "content": "a"}, *later]
    found = supervised(chat_format(templates.QWEN3), messages, tools=[{"name": "f"}])
    thought, empty = "<think>\nhm\n</think>\n\n" if reasoning and not later else "", "<think>\n\n</think>\n\n"
    rest = ["a<|im_end|>", f"{empty}end<|im_end|>"] if later else [f"{empty}a<|im_end|>"]
    assert found == [thought + '<tool_call>{"name": "f"}</tool_call><|im_end|>', *rest]


def test_a_template_that_moves_the_system_message():
    messages = [{"role": "system", "content": "Be brief."}, *turns("q1", "one", "q2", "two")]
    assert supervised(chat_format(templates.MISTRAL), messages) == ["one</s>", "two</s>"]


def test_a_cut_off_answer_gets_no_end_of_turn():
    assert supervised(chat_format(templates.CHATML), turns("q", "a", "q", "b"), cut_off=True) == ["a<|im_end|>", "b"]


def test_a_base_model_takes_plain_text_and_completions():
    chat = chat_format(None)
    assert supervised(chat, [], text="all of it") == ["all of it"]
    assert supervised(chat, turns("2 + 2 =", " 4")) == [" 4"]
    with pytest.raises(BadRecord, match=r"data\.chat_template"):
        chat.encode(Conversation(turns("a", "b", "c", "d")))


def test_a_template_of_the_users_own(tmp_path):
    (tmp_path / "own.jinja").write_text(templates.LLAMA3)
    chat = chat_format(None, chat_template=str(tmp_path / "own.jinja"))
    assert supervised(chat, turns("q", "a")) == ["a<|eot_id|>"]
    assert chat.tokenizer.decode(chat.user_opening()).endswith("user<|end_header_id|>\n\n")


def test_a_templates_refusal_is_a_bad_record():
    with pytest.raises(BadRecord, match="Roles must alternate"):
        chat_format(templates.GEMMA).encode(Conversation([*turns("a"), *turns("b", "c")]))
