"""Each field of a request that changes the prompt or names the model is applied as in vLLM, or refused by name."""

import json

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from megatron_ext.data.chat.templating import NO_TEMPLATE, ChatFormat
from megatron_ext.data.config import DataConfig, ImageRules, Source
from megatron_ext.data.corpus.prepare import corpus_folders
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import mark_supervised, summarise
from megatron_ext.data.reading.calls import read_call
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import record_of
from megatron_ext.errors import UserError
from tests.support.harbour import (
    ANSWER,
    CHAT,
    INPUTS,
    PROMPT,
    QUESTION,
    ROW,
    TEMPLATE,
    TIDE,
    call,
    chat_with,
    completion,
    parsed,
    prepared,
    records_in,
    rows_of,
    save_tokenizer_with_own_code,
    tokenizer_with,
)
from tests.support.runs import ROOT
from tests.support.targets import write_lines
from tests.support.templates import CHATML

IN_HULL = "<|end|><|turn|>user Tide in Hull?<|end|><|turn|>assistant "
ONE_STRING = {"input": {"type": "string", "description": "The freeform text payload for this tool."}}
SHELL = {"type": "object", "properties": ONE_STRING, "required": ["input"], "additionalProperties": False}
ROWS = {
    "responses_namespace": [
        f"<|turn|>tool {json.dumps(TIDE | {'name': 'sea__tide'})}{IN_HULL}"
        '[[<|call|>sea__tide{"port": "Hull"}<|end|>]]'
    ],
    "responses_custom": [
        f"<|turn|>tool {json.dumps({'name': 'shell', 'description': 'Runs a line', 'parameters': SHELL})}{IN_HULL}"
        '[[<|call|>shell{"input": "tides Hull"}<|end|>]]'
    ],
    "anthropic_thinking_off": [f"{PROMPT}<think></think>[[At noon.<|end|>]]"],
    "anthropic_late_system": [f"<|turn|>system Be brief. It is Monday.<|end|>{ROW}"],
    "request_settings": [
        "<|turn|>user Count up.<|end|><|turn|>assistant [[1, 2]]",
        "High tide is[[ at noon.]]",
        f"<|turn|>document High: noon.<|end|>{ROW}",
    ],
}


@pytest.mark.parametrize("name", ROWS)
def test_a_requests_settings_shape_its_row_also_once_a_refresh_has_stored_it(name, tmp_path):
    assert prepared(INPUTS / f"{name}.jsonl", tmp_path)[1] == ROWS[name]
    assert [row for record in records_in(f"{name}.jsonl") for row in rows_of(record_of(parsed(record)))] == ROWS[name]


def test_a_late_system_message_moves_only_where_vllm_moves_it():
    (record,) = records_in("anthropic_late_system.jsonl")
    (row,) = rows_of(record, chat_with(CHATML))
    assert row.index("Be brief.") < row.index("When is") < row.index("It is Monday.")
    to_generate = CHAT.history(parsed(record).messages[:-1])
    assert to_generate == [{"role": "system", "content": "Be brief. It is Monday."}, QUESTION]
    with pytest.raises(BadRecord, match="must come first"):  # The chat API moves none.
        rows_of(call(messages=record["request"]["messages"]))


@pytest.mark.parametrize(
    ("start", "shown"),
    [
        ("{{ reasoning_effort }}", "none"),
        ("{{ 'low' if reasoning_effort == 'low' else 'max' }}", "low"),
        ("{{ raise_exception('No.') if reasoning_effort == 'none' else reasoning_effort }}", "low"),
    ],
)
def test_disabled_thinking_is_a_low_effort_for_a_template_that_has_no_use_for_none(start, shown):
    (row,) = rows_of(records_in("anthropic_thinking_off.jsonl")[0], chat_with(start + CHATML))
    assert row.startswith(f"{shown}<|im_start|>")


def test_a_summary_stands_for_the_reasoning_of_an_earlier_answer():
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up."}]}
    (row,) = rows_of({"request": {"input": [QUESTION, summary, ANSWER, QUESTION]}, "response": ANSWER})
    assert row == f"{PROMPT}<think>Look it up.</think>At noon.<|end|>{ROW}"


def test_the_responses_apis_built_in_tools_are_not_shown():
    (record,) = records_in("responses_namespace.jsonl")
    record["request"]["tools"].append({"type": "web_search"})
    assert rows_of(record) == ROWS["responses_namespace"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("chat_template", CHATML),
        ("truncate_prompt_tokens", 5),
        ("add_generation_prompt", False),
        ("continue_final_message", True),
        ("include_reasoning", False),
        ("previous_input_messages", [{"role": "user"}]),
        ("prompt_embeds", "AAAA"),
        ("suffix", "}"),
        ("input_ids", [1, 2]),
        ("session_params", {"id": "s1"}),
    ],
)
def test_a_setting_that_cant_be_applied_is_refused_by_name(name, value):
    for record in (call(**{name: value}), call(extra_body={name: value})):
        with pytest.raises(BadRecord, match=name):
            rows_of(record_of(parsed(record)))
        with pytest.raises(BadRecord, match=name):
            CHAT.prompt(parsed(record))


def test_those_settings_pass_where_they_change_nothing():
    usual = {"add_generation_prompt": True, "continue_final_message": "False", "include_reasoning": True, "echo": True}
    usual |= {"chat_template": TEMPLATE, "add_special_tokens": True, "mm_processor_kwargs": {"max_pixels": 64}}
    for limit in (-1, len(CHAT.tokeniser.encode(PROMPT))):
        assert rows_of(call(**usual, truncate_prompt_tokens=limit)) == [ROW]


def completing(prompt, text, choice=None, **request):
    choices = [{"text": text, "finish_reason": "length", **(choice or {})}]
    return {"request": {"prompt": prompt, **request}, "response": {"choices": choices}}


def test_add_special_tokens_is_refused_where_it_adds_or_removes_a_bos():
    tokenizer = tokenizer_with()
    bos = [("<bos>", tokenizer.convert_tokens_to_ids("<bos>"))]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    chat = ChatFormat(tokenizer, DataConfig())
    assert rows_of(completing("<bos>1,", " 2", add_special_tokens=False), chat) == ["<bos>1,[[ 2]]"]
    for record in (call(add_special_tokens=True), completing("1,", " 2", add_special_tokens=False)):
        with pytest.raises(BadRecord, match="add_special_tokens"):
            rows_of(record, chat)


def test_a_completions_echo_list_and_token_ids():
    assert rows_of(completing(["1,"], "1, 2", echo=True)) == ["1,[[ 2]]"]
    assert rows_of(completing("1,", "1,", echo=True)) == []
    ids = {"prompt_token_ids": CHAT.tokeniser.encode("0,"), "token_ids": CHAT.tokeniser.encode(" 2")}
    assert rows_of(completing("1,", " 2", ids, echo=True)) == ["0,[[ 2]]"]
    for record, cause in [(completing("1,", " 2", echo=True), "echo"), (completing([5, 6], " 2"), "token ids")]:
        with pytest.raises(BadRecord, match=cause):
            parsed(record)


def test_two_adapters_are_two_models(tmp_path):
    with pytest.raises(UserError, match=r"several models: sql \(1 record\), verse \(1 record\)\. Set data\.model"):
        prepared(INPUTS / "two_adapters.jsonl", tmp_path)
    (row,) = prepared(INPUTS / "two_adapters.jsonl", tmp_path, model="sql")[1]
    assert "SELECT" in row


def test_data_fields_names_the_temperature():
    def temperature(theirs):
        (source,) = DataConfig(train="log", fields={"temperature": theirs}).train_sources()
        record = Record("a test, line 1", call(temperature=0.2) | {"meta": {"heat": 0.5}}, source.fields)
        return read_call(record, set(), ImageRules(), 0.7).temperature

    assert [temperature(theirs) for theirs in ("meta.heat", "absent", None)] == [0.5, 0.2, 0.7]


def with_ids():
    ids = CHAT.tokeniser.encode("At noon.<|end|>")
    return call(completion(token_ids=ids) | {"prompt_token_ids": CHAT.tokeniser.encode(PROMPT)})


def test_the_summary_says_whose_token_ids_were_used(tmp_path):
    foreign = call(completion(token_ids=[1, 2]) | {"prompt_token_ids": [3]})
    corpus, _ = prepared(write_lines(tmp_path / "log.jsonl", [with_ids(), foreign, call(), {"prompt": "q"}]), tmp_path)
    summary = summarise(corpus, corpus.token_counts(len(CHAT.tokenizer)).supervised, None, CHAT.tokenizer)
    assert "read from their own token ids: 1; tokenised from their text: 2" in summary


def test_a_stored_corpus_has_that_count_from_version_5_on():
    old, new = (Corpus(ROOT / "tests" / "stored" / name) for name in ("v3_tokens", "v5_tokens"))
    assert (old.manifest.from_ids, new.manifest.from_ids, new.manifest.version) == (None, 1, 5)
    assert mark_supervised(new[0], CHAT.tokenizer) == ROW


def test_a_target_with_no_template_takes_a_chat_only_with_its_token_ids():
    chat, reasoned = chat_with(None), {"messages": [QUESTION, ANSWER | {"reasoning_content": "See the table."}]}
    for record in (*records_in("one_call.jsonl"), call(), record_of(parsed(call())), reasoned):
        with pytest.raises(BadRecord, match=r"data\.chat_template"):
            rows_of(record, chat)
    assert rows_of(with_ids(), chat) == [ROW]
    assert chat.tokeniser.decode(chat.prompt(parsed(with_ids()))) == PROMPT
    assert chat.encode(parsed(completing("1,", " 2"))).notes == set()
    assert chat.encode(parsed({"prompt": "1,", "completion": " 2"})).notes == {NO_TEMPLATE}


def test_a_tokenizers_own_code_writes_the_prompt_and_names_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    save_tokenizer_with_own_code(tmp_path / "own")
    chat = ChatFormat(AutoTokenizer.from_pretrained(tmp_path / "own", trust_remote_code=True), DataConfig())
    path = INPUTS / "tool_call.jsonl"
    row = f'<|turn|>tool tide(port){IN_HULL}[[<|call|>tide{{"port": "Hull"}}<|end|>]]'
    assert prepared(path, tmp_path, chat)[1] == [row]
    assert rows_of(records_in("anthropic_thinking_off.jsonl")[0], chat) == ROWS["anthropic_thinking_off"]
    folders = [corpus_folders([Source(str(path))], one, DataConfig(), tmp_path)[0] for one in (chat, CHAT)]
    assert folders[0] != folders[1]
