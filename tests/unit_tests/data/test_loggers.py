"""The records of LiteLLM, Langfuse, OpenTelemetry and SGLang give the rows that the server's model read and wrote."""

import json
import random

import pytest

from megatron_ext.data.config import DataConfig, ImageRules, Source
from megatron_ext.data.reading.calls import read_call
from megatron_ext.data.reading.loggers import split_export
from megatron_ext.data.reading.messages import CutText, NotACall
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import models_of, record_of
from megatron_ext.errors import UserError
from tests.support.harbour import (
    ANSWER,
    CHAT,
    INPUTS,
    PROMPT,
    QUESTION,
    ROW,
    TIDE,
    call,
    completion,
    parsed,
    prepared,
    records_in,
    rows_of,
)
from tests.support.records import damaged
from tests.support.targets import write_lines

TOOL = f"<|turn|>tool {json.dumps(TIDE)}<|end|>"
CALL = '<|turn|>assistant [[<|call|>tide{"port": "Hull"}<|end|>]]'


LANGFUSE, LITELLM, SPEND, SPAN = (
    records_in(f"{name}.jsonl")[0] for name in ("langfuse", "litellm_marks", "litellm_spend", "otel")
)
RECEIVED, FINISHED = records_in("sglang.log")


def span(**attributes):
    named = {f"gen_ai.{name.replace('__', '.')}": value for name, value in attributes.items()}
    return SPAN | {"attributes": SPAN["attributes"] | named}


def sglang(out=None, **request):
    return FINISHED | {"obj": FINISHED["obj"] | request, "out": FINISHED["out"] | (out or {})}


@pytest.mark.parametrize(
    ("name", "rows", "passed_over"),
    [
        ("langfuse.jsonl", [ROW, f"{TOOL}<|turn|>user And in Hull?<|end|>{CALL}"], 1),
        ("litellm_spend.jsonl", [ROW], 0),
        (
            "litellm_settings.jsonl",
            [f"{TOOL}<|turn|>user Tide in Hull?<|end|>{CALL}", f"{PROMPT}<think></think>[[At noon.<|end|>]]"],
            0,
        ),
        ("otel.jsonl", [ROW], 0),
        ("sglang.log", [f"{PROMPT}[[At]]"], 1),
    ],
)
def test_a_loggers_file_gives_the_rows_inside_it(name, rows, passed_over, tmp_path):
    corpus, found = prepared(INPUTS / name, tmp_path)
    assert found == rows
    assert sum(corpus.manifest.dropped.values()) == corpus.manifest.dropped.get(NotACall.REASON, 0) == passed_over
    assert len(list(read_conversations([Source(str(INPUTS / name))], DataConfig(), CHAT.prompt))) == len(rows)


ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "At noon."}]}
SAME_CALL = {
    "Langfuse's objects": LANGFUSE | {"input": [QUESTION], "output": ANSWER, "model_parameters": {}},
    "Langfuse's API": {"traceId": "t", "type": "GENERATION", "input": {"messages": [QUESTION]}, "output": ANSWER},
    "Langfuse's stream": LANGFUSE | {"output": "At noon."},
    "Langfuse's choices": LANGFUSE | {"output": json.dumps([ANSWER, ANSWER | {"content": "At six."}])},
    "Langfuse's item": LANGFUSE | {"input": QUESTION["content"], "output": ITEM},
    "Langfuse's blocks": LANGFUSE | {"output": [{"type": "text", "text": "At noon."}]},
    "any trace": {"input": json.dumps([QUESTION]), "output": json.dumps(ANSWER)},
    "any trace's objects": {"input": [QUESTION], "output": ANSWER},
    "a quoted spend log": SPEND | {name: json.dumps(SPEND[name]) for name in ("messages", "proxy_server_request")},
    "a spend log's body": SPEND | {"proxy_server_request": {"url": "/v1", "body": {"messages": [QUESTION]}}},
    "LiteLLM's Responses API": LITELLM | {"call_type": "aresponses", "response": {"output": [ITEM]}},
    "SGLang's stop token": sglang({"text": "At noon.", "meta_info": {"finish_reason": {"type": "stop", "matched": 2}}}),
}


@pytest.mark.parametrize("name", SAME_CALL)
def test_each_form_of_a_call_gives_the_same_row_and_is_stored_as_it_is(name):
    assert rows_of(SAME_CALL[name]) == rows_of(record_of(parsed(SAME_CALL[name]))) == [ROW]


@pytest.mark.parametrize("answer", ['{"tide": "noon"}', '[{"port": "Hull"}]', '["page 4"]', '{"text": "noon"}'])
def test_an_answer_that_is_other_json_stays_as_it_is(answer):
    row = f"{PROMPT}[[{answer}<|end|>]]"
    assert rows_of({"input": QUESTION["content"], "output": answer}) == rows_of(LANGFUSE | {"output": answer}) == [row]


def test_a_spans_parts_instructions_and_tools_are_messages():
    calling = {"type": "tool_call", "id": "k1", "name": "tide", "arguments": {"port": "Hull"}}
    asked = [
        {"role": "user", "parts": [{"type": "text", "content": "Hull?"}]},
        {"role": "assistant", "parts": [calling]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "k1", "response": "12:00"}]},
    ]
    parts = [{"type": "reasoning", "content": "Again."}, calling]
    record = span(
        system_instructions=json.dumps([{"type": "text", "content": "Be brief."}]),
        tool__definitions=json.dumps([{"type": "function", **TIDE}]),
        input__messages=asked,
        output__messages=[{"role": "assistant", "parts": parts, "finish_reason": "tool_call"}],
    )
    called = '<|call|>tide{"port": "Hull"}<|end|>'
    history = f"<|turn|>user Hull?<|end|><|turn|>assistant <think></think>{called}<|turn|>tool 12:00<|end|>"
    answer = f"<|turn|>assistant [[<think>Again.</think>{called}]]"
    assert rows_of(record) == [f"{TOOL}<|turn|>system Be brief.<|end|>{history}{answer}"]


def test_a_collectors_line_is_split_into_its_spans():
    attributes = [{"key": key, "value": {"stringValue": value}} for key, value in SPAN["attributes"].items()]
    spans = [{"spanId": "1", "name": "GET"}, {"spanId": "2", "attributes": attributes}]
    other, chat = split_export(Record("a test, line 1", {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    assert rows_of(chat.value) == [ROW]
    with pytest.raises(NotACall):
        parsed(other.value)


@pytest.mark.parametrize("text", [PROMPT, None], ids=["one answer", "one of several"])
def test_sglangs_token_ids_are_trained_on_as_they_are(text):
    record = sglang({"output_ids": CHAT.tokeniser.encode("At")}, input_ids=[7, 8], text=text)
    found = read_call(Record("a test, line 1", record), set(), ImageRules(), None)
    (row,) = CHAT.encode(found.conversation).examples
    assert (row.tokens.tolist(), row.mask.tolist()) == ([7, 8, *record["out"]["output_ids"]], [0, 0, 1, 1])
    assert (found.temperature, models_of(Record("a test, line 1", record))) == (0.2, {"default"})
    with pytest.raises(BadRecord):
        parsed(record | {"obj": record["obj"] | {"image_data": ["a.png"]}})


@pytest.mark.parametrize("prompt", ['{"role": "a JSON prompt"}', '[{"role": "an unfinished one'])
def test_a_completions_prompt_is_text_even_if_it_looks_like_json(prompt):
    assert rows_of(sglang(text=prompt)) == [f"{prompt}[[At]]"]


def test_litellms_call_of_anthropics_api_is_read_as_one():
    """LiteLLM logs its system prompt as a message, and its response in OpenAI's format."""
    messages = [{"role": "system", "content": "Be brief. "}, QUESTION, {"role": "system", "content": "It is Monday."}]
    record = LITELLM | {"call_type": "anthropic_messages", "messages": messages}
    assert rows_of(record) == [f"<|turn|>system Be brief. It is Monday.<|end|>{ROW}"]


def test_a_text_completion_gets_no_template():
    assert rows_of(LITELLM | {"call_type": "atext_completion"}) == ["When is high tide?[[At noon.]]"]
    assert rows_of(span(operation__name="text_completion")) == ["When is high tide?[[At noon.]]"]


@pytest.mark.parametrize(
    "record",
    [
        LANGFUSE | {"model_parameters": '{"max_tokens": 8}', "usage_details": {"output": 8}},
        LANGFUSE | {"metadata": {"finish_reason": "length"}},
        span(response__finish_reasons=["length"]),
        sglang({"text": "At noon.", "meta_info": {"finish_reason": {"type": "stop", "matched": "\n"}}}),
        LITELLM | {"response": completion(provider_specific_fields={"stop_reason": "\n"})},
    ],
)
def test_an_answer_that_the_server_ended_gets_no_stop_token(record):
    assert rows_of(record) == [f"{PROMPT}[[At noon.]]"]


@pytest.mark.parametrize(
    "record",
    [
        LANGFUSE | {"level": "ERROR", "output": "Timed out."},
        LITELLM | {"status": "failure", "response": None, "error_str": "Timed out."},
        SPEND | {"status": "failure", "call_type": "", "response": {}},
        SPAN | {"attributes": SPAN["attributes"] | {"error.type": "timeout"}},
    ],
)
def test_a_failed_call_is_only_a_prompt(record):
    assert parsed(record).messages == [QUESTION]


@pytest.mark.parametrize(
    ("record", "temperature", "model"),
    [
        (LANGFUSE, 0.2, "tiny"),
        (LITELLM, 0.7, "tiny"),
        (records_in("litellm_settings.jsonl")[0], 0.2, "tiny"),
        (SPEND | {"proxy_server_request": {"model": "alias", "messages": [QUESTION], "temperature": 0}}, 0, "tiny"),
        (span(request__temperature=0.2, response__model="tiny-2"), 0.2, "tiny-2"),
        (FINISHED, 0.2, "default"),
        (sglang(lora_path="sql"), 0.2, "sql"),
    ],
)
def test_a_refresh_gets_the_calls_temperature_and_model(record, temperature, model):
    record = Record("a test, line 1", record)
    assert (read_call(record, set(), ImageRules(), 0.7).temperature, models_of(record)) == (temperature, {model})


def answering(text):
    return LITELLM | {"response": completion(ANSWER | {"content": text})}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (records_in("litellm_marks.jsonl")[1], "LiteLLM redacted"),
        (records_in("litellm_marks.jsonl")[2], "LiteLLM cut"),
        (LITELLM | {"response": {"text": "redacted-by-litellm"}}, "LiteLLM redacted"),
        ({"prompt": "q", "completion": "redacted-by-litellm"}, "LiteLLM redacted"),
        (answering("At...truncated by litellm, this logger does not support large content"), "LiteLLM cut"),
        (SPEND | {"proxy_server_request": "{}"}, "store_prompts_in_spend_logs"),
        (LANGFUSE | {"input": "<truncated due to size exceeding limit>"}, "Langfuse cut"),
        (LANGFUSE | {"output": "<fully masked due to failed mask function>"}, "Langfuse masked"),
        (LANGFUSE | {"input": [QUESTION | {"images": ["@@@langfuseMedia:type=image/png|id=1@@@"]}]}, "its image"),
        (LANGFUSE | {"output": LANGFUSE["output"][:-5]}, "response breaks off"),
        (span(input__messages=SPAN["attributes"]["gen_ai.input.messages"][:40]), "request breaks off"),
        (span(input__messages=None), "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"),
        (sglang(text=None), "--log-requests-level 3"),
        (sglang(text="a" * 1024 + "..." + "b" * 1024), "middle out of its obj.text"),
        (sglang({"output_ids": [1] * 1024 + ["..."] + [2] * 1024}), "middle out of its out.output_ids"),
        (sglang({"output_ids": [1], "meta_info": {"completion_tokens": 9}}, stream=True), "last chunk"),
    ],
)
def test_text_that_a_logger_cut_or_blanked_is_a_broken_record(record, cause):
    with pytest.raises(CutText, match=cause):
        parsed(record)


def test_talk_of_a_loggers_mark_is_no_cut():
    assert rows_of(answering('It logs "redacted-by-litellm" if... litellm_truncated is set.'))


EMBEDDED = {"object": "list", "data": [{"embedding": [0.5]}]}
NO_CALLS = [
    RECEIVED,
    sglang({"embedding": [0.5]}),
    sglang({"text": "", "meta_info": {"finish_reason": {"type": "length", "length": 0}}}),
    records_in("langfuse.jsonl")[2],
    span(operation__name="execute_tool"),
    LITELLM | {"call_type": "aembedding"},
    {"request": {"input": "tides"}, "response": EMBEDDED},
    {"input": ["tides"], "response": json.dumps({"body": EMBEDDED})},
]


def test_what_is_no_call_is_counted_and_never_outweighs_the_calls(tmp_path):
    corpus, rows = prepared(write_lines(tmp_path / "log.jsonl", [*NO_CALLS, call()]), tmp_path)
    assert (rows, corpus.manifest.dropped) == ([ROW], {NotACall.REASON: len(NO_CALLS)})
    with pytest.raises(UserError, match="none of its records is a call"):
        prepared(write_lines(tmp_path / "log.jsonl", NO_CALLS), tmp_path)


def test_data_fields_can_still_name_a_part_of_a_loggers_record():
    quoted = {"prompt": "attributes.gen_ai.input.messages", "completion": "attributes.gen_ai.output.messages"}
    assert rows_of(SPAN, **quoted) == [ROW]
    own = LANGFUSE | {"input": {"query": QUESTION["content"]}, "output": {"said": "At noon."}}
    assert rows_of(own, prompt="input.query", completion="output.said") == [ROW]
    assert parsed(LANGFUSE, source="name").group == "step"
    with pytest.raises(BadRecord, match=r"data\.fields\.prompt"):
        parsed(own)


def test_a_damaged_record_is_read_or_refused_but_never_raises_anything_else():
    draw, refused = random.Random(0), 0
    records = [*SAME_CALL.values(), *NO_CALLS, LANGFUSE, LITELLM, span(system_instructions=[{"type": "text"}])]
    for name in ("request_settings", "responses_namespace", "responses_custom", "anthropic_late_system"):
        records += records_in(f"{name}.jsonl")
    records += [
        span(**{f"{side}__messages": json.loads(SPAN["attributes"][f"gen_ai.{side}.messages"])})
        for side in ("input", "output")
    ]
    for value in (damaged(record, draw) for record in records for _ in range(100)):
        try:
            models_of(Record("a test, line 1", value))
            CHAT.encode(read_call(Record("a test, line 1", value), set(), ImageRules(), None).conversation)
        except BadRecord:
            refused += 1
    assert 500 < refused < 2500
