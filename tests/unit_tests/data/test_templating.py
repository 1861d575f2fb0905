"""The rule on small templates of our own, each with one trait. test_real_templates.py has the models' own."""

import itertools
import random
from datetime import date

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from megatron_ext.data.chat.rendering import Renderer
from megatron_ext.data.chat.rows import FOREIGN_IDS
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError
from tests.support import templates
from tests.support.real_templates import answers_in, assistant, encode, user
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
    return [text for _, text in answers_in(chat.encode(Conversation(messages, **rest)), chat.tokenizer)]


def served_prompts(chat, messages):
    return [
        chat.tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def prompts_in(chat, messages):
    return [prompt for prompt, _ in answers_in(chat.encode(Conversation(messages)), chat.tokenizer)]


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
    assert prompts_in(chat, messages) == served_prompts(chat, messages)
    assert chat.prompt(Conversation(messages)) == served_prompts(chat, messages)[0]


def test_reasoning_is_trained_on_though_the_template_drops_it_from_history():
    messages = turns("q1", "<think>\nfirst\n</think>\n\none", "q2", "<think>\nsecond\n</think>\n\ntwo")
    found = supervised(chat_format(templates.QWEN3), messages)
    assert found == ["<think>\nfirst\n</think>\n\none<|im_end|>", "<think>\nsecond\n</think>\n\ntwo<|im_end|>"]


def test_an_empty_think_block_is_not_supervised_when_the_prompt_gives_it():
    chat = chat_format(templates.QWEN3, template_args={"enable_thinking": False})
    assert supervised(chat, turns("q1", "one", "q2", "two")) == ["one<|im_end|>", "two<|im_end|>"]


@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "hm"}])
@pytest.mark.parametrize("later", [[], turns("more", "end")])
def test_tool_calls_are_supervised_and_their_results_are_not(reasoning, later):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
        **reasoning,
    }
    messages = [*turns("q"), call, {"role": "tool", "content": "42"}, {"role": "assistant", "content": "a"}, *later]
    found = supervised(chat_format(templates.QWEN3), messages, tools=[{"name": "f"}])
    thought, rest = "<think>\nhm\n</think>\n\n" if reasoning else "", ["end<|im_end|>"] if later else []
    assert found == [thought + '<tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>', "a<|im_end|>", *rest]


def test_a_template_that_moves_the_system_message():
    messages = [{"role": "system", "content": "Be brief."}, *turns("q1", "one", "q2", "two")]
    chat = chat_format(templates.MISTRAL)
    assert supervised(chat, messages) == ["one</s>", "two</s>"]
    assert prompts_in(chat, messages) == served_prompts(chat, messages)


def test_a_cut_off_answer_gets_no_end_of_turn():
    assert supervised(chat_format(templates.CHATML), turns("q", "a", "q", "b"), cut_off=True) == ["a<|im_end|>", "b"]


def test_a_base_model_takes_plain_text_and_completions():
    chat = chat_format(None)
    assert supervised(chat, [], text="all of it") == ["ll of it"]  # Nothing predicts the first token.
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


@pytest.mark.parametrize(
    ("template", "cause"), [("{% if %}", "Line 1 .* not valid Jinja"), ("x", "leaves out the answer")]
)
def test_a_broken_template_is_named_and_no_record_is_blamed(template, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        chat_format(template).encode(Conversation(turns("a", "b")))
    assert not isinstance(refusal.value, BadRecord)


@pytest.fixture
def work(monkeypatch):
    """Counts the messages rendered."""
    counts, render = [], Renderer.render

    def counting(self, messages, *arguments, **named):
        counts.append(len(messages))
        return render(self, messages, *arguments, **named)

    monkeypatch.setattr(Renderer, "render", counting)
    return counts


def test_the_work_for_one_row_is_linear_in_its_turns(work, monkeypatch):
    chat, messages = chat_format(templates.CHATML), turns(*map(str, range(2000)))
    tokenised, tokenise = [], chat.tokeniser.encode
    monkeypatch.setattr(chat.tokeniser, "encode", lambda text: tokenised.append(len(text)) or tokenise(text))
    (row,) = chat.encode(Conversation(messages)).examples
    text = chat.tokenizer.apply_chat_template(messages, tokenize=False)
    assert row.tokens.tolist() == chat.tokenizer.encode(text)[:-1]
    assert sum(work) < 6 * len(messages)
    assert sum(tokenised) < 3 * len(text)


@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}], ids=["one row", "a row a turn"])
def test_no_turn_beyond_max_length_is_rendered(work, arguments):
    chat = chat_format(templates.QWEN3, template_args=arguments)
    rows = chat.encode(Conversation(turns(*map(str, range(2000)))), max_length=300)
    assert rows.cut
    assert 280 < len(rows.examples[-1].tokens) <= 300
    assert max(work) < 30


def test_a_turn_that_fits_again_once_reasoning_is_dropped_is_kept():
    result = {"role": "tool", "content": "42"}
    call = assistant("", "long " * 30, tool_calls=[{"function": {"name": "f", "arguments": {}}}])
    messages = [user("q"), call, result, assistant("lost"), user("r"), assistant("kept")]
    chat = chat_format(templates.QWEN3)
    found = answers_in(chat.encode(Conversation(messages), max_length=220), chat.tokenizer)
    assert [text for _, text in found[1:]] == ["kept<|im_end|>"]


@pytest.mark.parametrize(
    "template",
    [
        templates.CHATML.replace("{{ m.content }}", "Round {{ loop.index }}: {{ m.content }}").replace(
            "assistant\n", "assistant\nRound {{ messages | length + 1 }}: "
        ),
        templates.CHATML.replace("in messages", "in messages[-21:]"),
        templates.CHATML.replace("{{ m.content }}", "{{ m.content if loop.revindex < 12 else '...' }}"),
    ],
    ids=["numbers its turns", "keeps the last turns", "shortens old turns"],
)
def test_a_template_that_an_abridged_history_misleads_is_still_exact(template):
    chat, messages = chat_format(template), turns(*map(str, range(50)))
    assert prompts_in(chat, messages) == served_prompts(chat, messages)


def sentencepiece_like():
    """It puts a BOS and a space before a text, and merges a space with the letter after it."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *"▁abQA:0\n", "▁a", "▁b"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = "<s>{% for m in messages %}{{ 'Q: ' ~ m.content ~ ' A: ' if m.role == 'user' else m.content ~ '</s>' }}"
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template + "{% endfor %}"}
    return ChatFormat(PreTrainedTokenizerFast(tokenizer_object=backend, **settings), DataConfig())


def pieces(chat, record):
    names = chat.tokenizer.convert_ids_to_tokens
    return [(names(row.tokens[~row.mask]), names(row.tokens[row.mask])) for row in encode(chat, record).examples]


def test_an_answer_never_merges_with_its_prompts_last_token():
    first, second = pieces(sentencepiece_like(), {"messages": turns("a", "b", "a", "a")})
    assert first == (["<s>", "Q", ":", "▁a", "▁", "A", ":", "▁"], ["b", "</s>"])
    assert second[0][7:9] == ["▁b", "</s>"]  # As history, it has merged.


@pytest.mark.parametrize("text", ["<s>Q", "Q"])
def test_text_gets_one_bos(text):
    chat = sentencepiece_like()
    for record in ({"text": text}, {"prompt": text, "completion": "b"}):
        chat.template = None
        assert encode(chat, record).examples[0].tokens.tolist().count(0) == 1


def test_a_prompt_that_has_been_through_the_template_does_not_go_through_again():
    chat, messages = chat_format(templates.LLAMA3), turns("q", "a")
    rendered = chat.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    found = answers_in(encode(chat, {"prompt": rendered, "completion": "a"}), chat.tokenizer)
    assert found == [(served_prompts(chat, messages)[0], "a<|eot_id|>")]
    assert chat.prompt(Conversation(turns(rendered))) == found[0][0]


def test_the_date_is_the_one_given():
    template = "{{ strftime_now('%d %b %Y') }}" + templates.CHATML
    chats = [ChatFormat(byte_tokenizer(template), DataConfig(), today=date(2020, 2, day)) for day in (3, 4)]
    assert chats[0].tokenizer.decode(chats[0].prompt(Conversation(turns("q")))).startswith("03 Feb 2020<|im_start|>")
    assert chats[0].circumstances != chats[1].circumstances


def stored(chat, text, prompt, shared=0, **fields):
    ids = chat.tokenizer.encode(text + "</s>")
    return assistant(text, prompt_shared=shared, prompt_token_ids=prompt, token_ids=ids, **fields)


def test_stored_ids_are_trained_on_as_they_are():
    chat = chat_format(templates.CHATML)
    a, b = chat.tokenizer.encode("a</s>"), chat.tokenizer.encode("b</s>")
    answers = [
        stored(chat, "a", [1, 2]),
        stored(chat, "b", [3], shared=4, weight=0),
        stored(chat, "c", [1, 2, *a, 3, *b, 4]),  # A log repeats the whole prompt.
        stored(chat, "d", [5], shared=1),
        assistant("e"),
    ]
    messages = [message for answer in answers for message in (user("q"), answer)]
    rows = encode(chat, {"messages": messages})
    found = answers_in(rows, chat.tokenizer)
    assert found[:3] == [([1, 2], "a</s>"), ([1, 2, *a, 3, *b, 4], "c</s>"), ([1, 5], "d</s>")]
    assert found[3:] == [(served_prompts(chat, messages)[-1], "e<|im_end|>")]
    assert (len(rows.examples), rows.notes) == (3, set())


@pytest.mark.parametrize("change", [{"content": "edited"}, {"token_ids": [9999]}, {"prompt_shared": 7}])
def test_stored_ids_that_are_not_the_texts_are_passed_by_with_a_note(change):
    chat = chat_format(templates.CHATML)
    answer = stored(chat, "a", [1, 2]) | change
    rows = encode(chat, {"messages": [user("q"), answer]})
    assert [text for _, text in answers_in(rows, chat.tokenizer)] == [answer["content"] + "<|im_end|>"]
    assert rows.notes == {FOREIGN_IDS}


@pytest.mark.parametrize(
    ("answer", "fields", "cause"),
    [
        ({"weight": 0.5}, {}, "weight is 0.5, and must be 0 or 1"),
        ({"token_ids": ["1"], "prompt_token_ids": [1]}, {}, "token_ids must list whole numbers"),
        ({}, {"chat_template_kwargs": [1]}, "must be an object"),
        ({}, {"chat_template_kwargs": {"chat_template": "x"}}, "can't bring its own template"),
        ({}, {"reasoning_effort": 3}, "must be a word"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(answer, fields, cause):
    with pytest.raises(BadRecord, match=cause):
        encode(chat_format(templates.CHATML), {"messages": [user("q"), assistant("a", **answer)], **fields})
