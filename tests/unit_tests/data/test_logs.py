"""Production logs read as the same conversations in `messages` do."""

import json
import random
import tracemalloc

import pytest

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.errors import UserError
from tests.support.records import damaged, read, read_noting, texts
from tests.support.targets import write_lines


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def completion(content, finish_reason="stop", **more):
    choice = {"index": 0, "message": assistant(content, refusal=None), "finish_reason": finish_reason, **more}
    return {"id": "c1", "object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 3}}


def item(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def one(tmp_path, row, **settings):
    (conversation,), said = read_noting(write_lines(tmp_path / "log.jsonl", [row]), **settings)
    return conversation, said


SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = [SYSTEM, user("Hello."), assistant("OLD"), user("1 plus 2?")]
CONTEXT = [*ASKED[:2], assistant("OLD", weight=0), ASKED[3]]
REQUEST = {"model": "m", "messages": ASKED, "temperature": 0}
ITEMS = {"model": "m", "instructions": "Be brief.", "input": [item(m["role"], m["content"]) for m in ASKED[1:]]}
BLOCKS = {"system": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}], "messages": ASKED[1:]}
ANTHROPIC = {"id": "m1", "type": "message", "model": "m", **assistant([{"type": "text", "text": "3."}])}


def chunk(finish_reason=None, **delta):
    return {"model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def events(chunks):
    return "".join(f"data: {json.dumps(one)}\r\n\r\n" for one in chunks) + "data: [DONE]\r\n\r\n"


def block_events(index, block, *deltas):
    rest = [{"type": "content_block_delta", "index": index, "delta": {"type": "a_delta", **one}} for one in deltas]
    return [{"type": "content_block_start", "index": index, "content_block": block}, *rest]


def anthropic_events(*blocks):
    start = {"type": "message_start", "message": ANTHROPIC | {"content": [], "stop_reason": None}}
    return [start, *blocks, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}]


CHUNKS = [chunk(role="assistant", content=""), chunk(content="3"), chunk(content="."), chunk("stop"), {"choices": []}]
BLOCK_EVENTS = anthropic_events(*block_events(0, {"type": "text", "text": ""}, {"text": "3"}, {"text": "."}))
ITEM_EVENTS = [
    {"type": "response.created", "response": {"output": []}},
    {"type": "response.output_text.delta", "delta": "3."},
    {"type": "response.completed", "response": {"status": "completed", "output": [item("assistant", "3.")]}},
]
LOGS = {
    "chunks": {"request": REQUEST, "response": CHUNKS},
    "quoted_chunks": {**REQUEST, "response": json.dumps(CHUNKS)},
    "events": {"request": REQUEST, "response": {"status_code": 200, "body": events(CHUNKS)}},
    "event_lines": {"request": REQUEST, "response": events(CHUNKS).splitlines()},
    "anthropic_events": {"request": BLOCKS, "response": events(BLOCK_EVENTS)},
    "responses_events": {"request": ITEMS, "response": ITEM_EVENTS},
    "pair": {"request": REQUEST, "response": completion("3.")},
    "quoted": {"request": json.dumps(REQUEST), "response": json.dumps(completion("3."))},
    "http": {"request": {"url": "/v1", "body": REQUEST}, "response": {"status_code": 200, "body": completion("3.")}},
    "flat": {**REQUEST, "response": completion("3.")},
    "flat_text": {**REQUEST, "response": "3."},
    "flat_message": {**REQUEST, "response": assistant("3.")},
    "merged": REQUEST | completion("3."),
    "appended": {"messages": [*ASKED, assistant("3.")], "response": completion("3.")},
    "responses": {**ITEMS, "output": [item("assistant", "3.")], "text": {"format": {"type": "text"}}},
    "responses_pair": {"request": ITEMS, "response": {"status": "completed", "output": [item("assistant", "3.")]}},
    "anthropic_pair": {"request": BLOCKS, "response": ANTHROPIC | {"stop_reason": "end_turn"}},
}


@pytest.mark.parametrize("name", LOGS)
def test_only_the_logged_answer_is_trained_on_after_its_context(tmp_path, name):
    assert one(tmp_path, LOGS[name]) == one(tmp_path, {"messages": [*CONTEXT, assistant("3.")]})


def test_an_agents_blocks_and_items_are_its_messages(tmp_path):
    function = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
    call = {"id": "t1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    calling = assistant(None, reasoning_content="Use add.", tool_calls=[call])
    rest = [{"role": "tool", "tool_call_id": "t1", "content": "1"}, user("Go on.")]
    answer = assistant("It is 1.", reasoning_content="Done.")
    tools = [{"type": "function", "function": function}]

    def thinking(text):
        return {"type": "thinking", "thinking": text, "signature": "x"}

    use = {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "1"}]}
    blocks = [
        user("?"),
        assistant([thinking("Use add."), use]),
        user([result, {"type": "text", "text": "Go on."}]),
        assistant([thinking("Done."), {"type": "text", "text": "It is 1."}]),
    ]
    schema = {"name": "add", "description": "Adds.", "input_schema": {"type": "object"}}
    expected = one(tmp_path, {"tools": tools, "messages": [user("?"), calling, *rest, answer]})
    assert one(tmp_path, {"tools": [schema], "messages": blocks}) == expected

    def reasoning(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    items = [
        user("?"),
        reasoning("Use add."),
        {"type": "function_call", "call_id": "t1", "name": "add", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "t1", "output": "1"},
        item("user", "Go on."),
    ]
    logged = {"input": items, "output": [reasoning("Done."), item("assistant", "It is 1.")]}
    expected = one(tmp_path, {"tools": tools, "messages": [user("?"), calling | {"weight": 0}, *rest, answer]})
    assert one(tmp_path, {"tools": [{"type": "function", **function}], **logged}) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"request": REQUEST, "response": completion("3", "length")},
        {"request": REQUEST, "response": CHUNKS[:2]},
        {"request": BLOCKS, "response": BLOCK_EVENTS[:3]},
        {"request": REQUEST, "response": completion("3", stop_reason="END")},
        {"request": BLOCKS, "response": ANTHROPIC | {"stop_reason": "max_tokens"}},
        {**REQUEST, "response": assistant("3"), "finish_reason": "length"},
        {**ITEMS, "output": [item("assistant", "3")], "status": "incomplete"},
    ],
)
def test_an_answer_that_the_server_ended_is_cut_off(tmp_path, row):
    assert one(tmp_path, row)[0].cut_off


def test_a_streams_reasoning_calls_and_token_ids_are_put_together(tmp_path):
    def piece(index, arguments, **function):
        named = {"id": f"t{index}"} if function else {}
        return chunk(tool_calls=[{"index": index, **named, "function": {"arguments": arguments, **function}}])

    calls = [{"id": f"t{n}", "function": {"name": "add", "arguments": {"a": n}}} for n in range(2)]
    expected = one(tmp_path, {"messages": [*CONTEXT, assistant(None, reasoning="Add it.", tool_calls=calls)]})
    chunks = [chunk(reasoning_content="Add"), chunk(reasoning_content=" it."), piece(0, '{"a"', name="add")]
    chunks += [piece(1, "", name="add"), piece(0, ": 0}"), piece(1, '{"a": 1}'), chunk("tool_calls")]
    assert one(tmp_path, {"request": REQUEST, "response": chunks}) == expected

    blocks = block_events(0, {"type": "thinking", "thinking": ""}, {"thinking": "Add"}, {"thinking": " it."})
    for n in range(2):
        use = {"type": "tool_use", "id": f"t{n}", "name": "add", "input": {}}
        blocks += block_events(n + 1, use, {"partial_json": '{"a"'}, {"partial_json": f": {n}}}"})
    assert one(tmp_path, {"request": BLOCKS, "response": anthropic_events(*blocks)}) == expected

    chunks = [{"prompt_token_ids": [5, 6], **chunk()}]
    chunks += [{"choices": [{"delta": {"content": "3"}, "token_ids": [7]}]}] * 2
    answer = one(tmp_path, {"request": REQUEST, "response": chunks})[0].messages[-1]
    assert (answer["content"], answer["prompt_token_ids"], answer["token_ids"]) == ("33", [5, 6], [7, 7])


@pytest.mark.parametrize("text", ['[{"choices": ["a", "b"]}]', 'data: {"a": 1', "[1] A source", '{"model": "T"}'])
def test_an_answer_that_only_looks_like_a_response_is_text(tmp_path, text):
    assert texts([one(tmp_path, {"prompt": "q", "response": text})[0]]) == [["q", text]]


def test_reasoning_details_are_reasoning_unless_they_only_summarise_it(tmp_path):
    def logged(details, **fields):
        response = {"choices": [{"message": assistant("3.", reasoning_details=details, **fields)}]}
        found, said = one(tmp_path, {"request": REQUEST, "response": response})
        return found.messages[-1], "only summarised" in said

    details = [{"type": "reasoning.text", "text": "Add"}, {"type": "reasoning.text", "text": " it."}]
    assert logged(details) == (assistant("3.", reasoning_content="Add it."), False)
    assert logged([{"type": "reasoning.summary", "summary": "Adds."}], reasoning="Adds.") == (assistant("3."), True)


def test_a_requests_settings_and_a_servers_token_ids_are_kept(tmp_path):
    request = {**REQUEST, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}, "reasoning_effort": "low"}
    response = completion("3.", token_ids=[7, 8]) | {"prompt_token_ids": [5, 6]}
    found, _ = one(tmp_path, {"request": request, "response": response})
    assert (found.chat_template_kwargs, found.reasoning_effort) == ({"enable_thinking": False}, "low")
    assert (found.messages[-1]["prompt_token_ids"], found.messages[-1]["token_ids"]) == ([5, 6], [7, 8])
    assert one(tmp_path, {**LOGS["responses"], "reasoning": {"effort": "high"}})[0].reasoning_effort == "high"
    raw, _ = one(tmp_path, {"request": {"prompt": "1 + 2 ="}, "response": {"choices": [{"text": " 3"}]}})
    assert (texts([raw]), raw.templated) == ([["1 + 2 =", " 3"]], False)


@pytest.mark.parametrize(
    "failure",
    [
        {"response": {"error": {"message": "overloaded"}}},
        {"response": {"status_code": 429, "body": {}}},
        {"response": {"object": "error", "message": "too long", "code": 400}},
        {"response": "Bad Gateway", "status_code": 502},
        {"response": None, "error": "timeout"},
        {"response": [*CHUNKS[:2], {"error": {"message": "overloaded"}}]},
        {"response": ITEM_EVENTS[:2]},
        {"response": completion(None, "content_filter")},
    ],
)
def test_a_failed_request_is_a_prompt_with_nothing_to_train_on(tmp_path, failure):
    for request in (REQUEST, {"request": REQUEST}):
        found, said = one(tmp_path, request | failure)
        assert found.messages == CONTEXT
        assert "a request that failed or got an empty answer (1 record)" in said


def test_what_a_response_holds_beside_its_answer_is_named(tmp_path):
    response = completion("3.")
    response["choices"] += completion("Three.")["choices"]
    assert "'choices[1:]'" in one(tmp_path, {"request": REQUEST, "response": response})[1]
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Adds."}]}
    found, said = one(tmp_path, {**ITEMS, "output": [summary, item("assistant", "3.")]})
    assert found.messages[-1] == assistant("3.")
    assert "only summarised" in said


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (completion("3."), "a response without its request"),
        ({**LOGS["responses"], "previous_response_id": "r1"}, "previous_response_id"),
        ({**ITEMS, "output": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"request": REQUEST, "response": {"choices": [{"delta": {"content": "3"}}]}}, "one chunk of a stream"),
        ({"request": REQUEST, "response": 'data: {"choices": [{"delta": {"con'}, "event is not valid JSON"),
        ({"request": {"messages": [user("?"), assistant("It is")]}, "response": ANTHROPIC}, "continues one"),
    ],
)
def test_a_log_that_lacks_what_the_model_read_or_wrote_is_refused(tmp_path, row, cause):
    with pytest.raises(UserError, match=cause):
        one(tmp_path, row)


def asks(number, text=None):
    return {"custom_id": f"r{number}", "url": "/v1", "body": {"messages": [user(text or f"q{number}")]}}


def answers(number, text=None):
    response = {"status_code": 200, "body": completion(text or f"a{number}")}
    return {"id": "b", "custom_id": f"r{number}", "response": response, "error": None}


def test_a_batch_is_joined_however_its_halves_are_laid_out(tmp_path):
    requests, results = [asks(n) for n in range(30)], [answers(n) for n in range(30)]
    random.Random(0).shuffle(results)
    (folder := tmp_path / "batch").mkdir()
    first, second = write_lines(folder / "a.jsonl", results), write_lines(folder / "b.jsonl", requests)
    joined = write_lines(tmp_path / "joined.jsonl", results[:9] + requests + results[9:])
    rows = [{"messages": [user(f"q{n}"), assistant(f"a{n}")]} for n in range(30)]
    expected = read_noting(write_lines(tmp_path / "plain.jsonl", rows))
    for train in (folder, folder / "*", [first, second], [second, first], joined):
        assert read_noting(train) == expected
    assert texts(read(second)) == [[f"q{n}"] for n in range(30)]
    with pytest.raises(UserError, match=r"a.jsonl, line 1: .*give the batch's input too\.$"):
        read(first)


def test_an_anthropic_batch_and_requests_that_failed_or_were_sent_again(tmp_path):
    failed = {"custom_id": "r1", "response": None, "error": {"code": "batch_expired"}}
    rows = [asks(0), asks(1), asks(2), asks(0), failed | {"custom_id": "r0"}, answers(0), failed]
    rows += [{"custom_id": "x", "result": {"type": "succeeded", "message": ANTHROPIC}}]
    rows += [{"custom_id": "x", "params": {"messages": [user("qx")]}}]
    found, said = read_noting(write_lines(tmp_path / "batch.jsonl", rows))
    assert texts(found) == [["q0", "a0"], ["q1"], ["q2"], ["qx", "3."]]
    assert "failed or got an empty answer (1 record), a batch request that has no result (1 record)" in said


def test_batches_that_use_the_same_ids_are_never_mixed_up(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_lines(tmp_path / name / "in.jsonl", [asks(0, f"q{name}")])
        write_lines(tmp_path / name / "out.jsonl", [answers(0, f"a{name}")])
    assert texts(read([tmp_path / "a", tmp_path / "b"])) == [["qa", "aa"], ["qb", "ab"]]
    assert texts(read(tmp_path / "*" / "in.jsonl")) == [["qa"], ["qb"]]
    assert texts(read(tmp_path / "*" / "*")) == [["qa", "aa"], ["qb", "ab"]]
    with pytest.raises(UserError, match=r"another request, at .*b/in.jsonl, line 1, has its custom_id"):
        read([tmp_path / "*" / "in.jsonl", tmp_path / "a" / "out.jsonl"])
    with pytest.raises(UserError, match="two different results"):
        read([tmp_path / "a" / "in.jsonl", tmp_path / "*" / "out.jsonl"])


def test_joining_holds_no_half_in_memory(tmp_path):
    rows = [answers(n, "a" * 4000) for n in range(1000)] + [asks(n, "q" * 4000) for n in range(1000)]
    source = Source(str(write_lines(tmp_path / "batch.jsonl", rows)))
    tracemalloc.start()
    count = sum(1 for _ in read_sources([source], DataConfig().max_record_chars))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < 1e6  # Each half is 4 MB.


def test_a_damaged_log_is_read_or_refused_but_never_raises_anything_else(tmp_path):
    blocks = [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "r"}]}])
    items = [{"type": "reasoning", "content": [{"text": "t"}]}, {"type": "function_call", "name": "f"}]
    rows = [*LOGS.values(), asks(0), answers(0), {"question": "q", "context": ["c"], "history": [["q", "a"]]}]
    rows += [{"messages": [user("?"), assistant(blocks), result], "tools": [{"name": "f", "input_schema": {}}]}]
    rows += [{**ITEMS, "output": items, "reasoning": {"effort": "low"}, "extra_body": {"chat_template_kwargs": {}}}]
    draw = random.Random(0)
    path = write_lines(tmp_path / "log.jsonl", [damaged(row, draw) for row in rows for _ in range(300)])
    assert 1000 < len(read(path, on_bad_record="skip")) < 6000
