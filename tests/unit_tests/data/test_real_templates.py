"""The rule on real models' templates: each answer follows a server's prompt, and is what the model wrote."""

import pytest

from megatron_ext.data.chat import answers
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import parse
from tests.support.real_templates import (
    DEEPSEEK_END,
    NAMES,
    OFF,
    ON,
    TOOLS,
    V3_CALL,
    answers_in,
    assistant,
    call,
    cases,
    chat_for,
    encode,
    expected_answers,
    family_of,
    found_answers,
    result,
    user,
)

ASKED = user("Is 91 prime?")
TWO_TURNS = {"messages": [ASKED, assistant("No."), user("And 97?"), assistant("Yes.")]}


def texts(name, record):
    """Each answer's prompt, and the answer."""
    chat = chat_for(name)
    return [(chat.tokenizer.decode(ids), text) for ids, text in answers_in(encode(chat, record), chat.tokenizer)]


def prompt(name, record):
    chat = chat_for(name)
    return chat.tokenizer.decode(chat.prompt(parse(Record("a test, line 1", record), set())))


@pytest.mark.parametrize("name", NAMES)
def test_every_case_keeps_the_rule(name):
    chat = chat_for(name)
    for case, record in cases(family_of(name)).items():
        expected = expected_answers(name, record)
        assert found_answers(chat, record) == expected, case
        assert expected or "tools" in record, case


@pytest.mark.parametrize("answer", [assistant("<think>\nTry seven"), assistant("", "Try seven")])
def test_cut_off_reasoning_gets_no_empty_block_and_no_end(answer):
    found = texts("qwen3", {"messages": [ASKED, answer], "finish_reason": "length"})
    assert found == [("<|im_start|>user\nIs 91 prime?<|im_end|>\n<|im_start|>assistant\n", "<think>\nTry seven")]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("Try seven.\n</think>\n\nNo."),
        assistant("<think>\nTry seven.\n</think>\n\nNo."),
        assistant("No.", "Try seven."),
        assistant("\n\nNo.", "Try seven.\n"),
    ],
    ids=["as written", "with the prompt's tag", "parsed and trimmed", "parsed"],
)
def test_reasoning_that_the_template_never_renders_is_kept(answer):
    ((given, written),) = texts("deepseek_r1_distill", {"messages": [ASKED, answer]})
    assert given.endswith("<think>\n")
    assert written == f"Try seven.\n</think>\n\nNo.{DEEPSEEK_END}"


def test_gemma_4_keeps_its_inline_reasoning():
    answer = "<|channel>thought\nTry seven.\n<channel|>No."
    ((given, written),) = texts("gemma4_v10", {"messages": [ASKED, assistant(answer)], **ON})
    assert (given.endswith("<|turn>model\n"), written) == (True, answer + "<turn|>")


def test_every_turn_has_the_empty_think_block_that_the_server_fed():
    found = texts("qwen3", TWO_TURNS | OFF)
    assert [given.endswith("assistant\n<think>\n\n</think>\n\n") for given, _ in found] == [True, True]
    assert [written for _, written in found] == ["No.<|im_end|>", "Yes.<|im_end|>"]


@pytest.mark.parametrize("thinking", [ON, OFF])
def test_glm_stops_with_the_next_turns_token(thinking):
    assert [written for _, written in texts("glm4_7", TWO_TURNS | thinking)] == ["No.<|user|>", "Yes.<|user|>"]


def test_harmony_that_no_server_parsed_is_trained_as_written_and_parsed_as_history():
    answer = "<|channel|>analysis<|message|>Sum.<|end|><|start|>assistant<|channel|>final<|message|>Ok"
    raw_call = "<|channel|>commentary to=functions.add json<|message|>{}"
    first, second = texts("gptoss", {"messages": [ASKED, assistant(answer), user("Add."), assistant(raw_call)]})
    assert (first[1], second[1]) == (answer + "<|return|>", raw_call + "<|call|>")
    assert second[0] == prompt("gptoss", {"messages": [ASKED, assistant("Ok", weight=0), user("Add.")]})


def test_a_closing_that_the_model_wrote_is_not_written_twice():
    raw = {"messages": [ASKED, assistant("No.<|END_RESPONSE|>"), *TWO_TURNS["messages"][2:]]}
    assert texts("cohere2", raw) == texts("cohere2", TWO_TURNS)


@pytest.mark.parametrize(
    ("name", "token"), [("gptoss", "<|end|>"), ("glm4_7", "<|assistant|>"), ("qwen3", "<|im_end|>")]
)
def test_a_self_written_prompt_ends_where_a_users_turn_does(name, token):
    chat = chat_for(name)
    assert chat.end_of_user_turn_ids() == {chat.tokenizer.convert_tokens_to_ids(token)}


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
def test_arguments_may_be_a_string_or_a_mapping_whichever_the_template_wants(arguments):
    record = {"messages": [ASKED, assistant(None, tool_calls=[{"function": {"name": "add", "arguments": arguments}}])]}
    assert texts("deepseekv3", record)[0][1] == V3_CALL
    assert "<parameter=a>\n1\n" in texts("qwen3_coder", record)[0][1]


@pytest.mark.parametrize(
    ("name", "count", "what"), [("deepseek_r1_distill", 1, "a tool call"), ("gptoss", 2, "several")]
)
def test_a_call_that_the_template_cannot_write_is_refused_by_name(name, count, what):
    with pytest.raises(BadRecord, match=f"can't write {what}"):
        texts(name, {"messages": [ASKED, assistant(None, tool_calls=call()["tool_calls"] * count)], "tools": TOOLS})


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4_v10", "glm4_7", "deepseekv3_v5", "gptoss"])
def test_content_beside_a_call_is_kept(name):
    ((_, written),) = texts(name, {"messages": [ASKED, call() | {"content": "Let me add."}], "tools": TOOLS})
    assert written.count("Let me add.") == 1
    assert "add" in written.replace("Let me add.", "")


@pytest.mark.parametrize(
    ("name", "joined"), [("glm4_7", "ab"), ("mistral_medium_3_5", "ab"), ("gemma3", "ab"), ("qwen3", "a\nb")]
)
def test_content_parts_are_joined_as_vllm_has_them_joined(name, joined):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert prompt(name, {"messages": [user(parts)]}) == prompt(name, {"messages": [user(joined)]})


def test_the_developer_role_stays_only_where_the_template_knows_it():
    system, developer = ({"role": role, "content": role.upper()} for role in ("system", "developer"))
    assert "system\nSYSTEM\n\nDEVELOPER<|im_end|>" in prompt("qwen3", {"messages": [system, ASKED, developer]})
    assert "# Instructions\n\nDEVELOPER" in prompt("gptoss", {"messages": [developer, ASKED]})


def test_a_records_arguments_and_effort_count_for_it_alone():
    chat, record = chat_for("qwen3"), {"messages": [ASKED, assistant("No.")]}
    settings = [OFF | {"reasoning_effort": "high"}, {}, {"reasoning_effort": "none"}, {"reasoning_effort": "low"}]
    prompts = [answers_in(encode(chat, record | fields), chat.tokenizer)[0][0] for fields in settings]
    assert [chat.tokenizer.decode(ids).endswith("</think>\n\n") for ids in prompts] == [True, False, True, False]
    assert "Reasoning: high" in prompt("gptoss", record | {"reasoning_effort": "high"})


@pytest.mark.parametrize(
    ("name", "answer", "fields", "note"),
    [
        ("qwen3_6", assistant("No."), {}, answers.NO_REASONING),
        ("qwen3", assistant("No.", "Hm."), OFF, answers.UNASKED_REASONING),
        ("llama3", assistant("No.", "Hm."), {}, answers.LOST_REASONING),
        ("qwen3_6", assistant("No.", "Hm."), {}, None),
    ],
)
def test_reasoning_that_does_not_fit_the_prompt_is_noted(name, answer, fields, note):
    assert encode(chat_for(name), {"messages": [ASKED, answer], **fields}).notes == {note} - {None}


@pytest.mark.parametrize(
    ("record", "last"),
    [
        ({"messages": [ASKED, call(), result()]}, "Result 0\n</tool_response>"),
        ({"messages": [ASKED, call(), result(), assistant("No.")]}, "prime?"),
        ({"messages": [ASKED, assistant("No.", weight=0), user("And 97?"), assistant("Yes.")]}, "And 97?"),
        ({"messages": [user("A file."), ASKED]}, "prime?"),
        ({"turns": ["First.", "Second."]}, "First."),
    ],
)
def test_where_an_evaluation_prompt_ends(record, last):
    assert prompt("qwen3", record).endswith(f"{last}<|im_end|>\n<|im_start|>assistant\n")
