"""From prompts through `generate` to the rows that training reads."""

import json
from datetime import date

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_ext import api
from megatron_ext.run import chat
from tests.support.memorised import generated_rows, letter_by_letter, save_memorising_target, trained_answers
from tests.support.real_templates import (
    DEEPSEEK_END,
    JSON_CALL,
    OFF,
    TOOLS,
    assistant,
    call,
    result,
    served_prompt,
    tokenizer_for,
    user,
)
from tests.support.server import KEY, faulty_server
from tests.support.targets import byte_tokenizer, save_target, write_lines
from tests.support.templates import CHATML

ASKED, AGAIN = user("Is 91 prime?"), user("And 97?")
HARMONY = "<|channel|>analysis<|message|>Try 7.<|end|><|start|>assistant<|channel|>final<|message|>No."
# What the model writes, its stop token, what a client sends back as history, and the rows that two turns make.
ANSWERS = {
    "qwen3": ("<think>\nTry 7.\n</think>\n\nNo.", "<|im_end|>", None, 2),
    "deepseek_r1_distill": ("Try 7.\n</think>\n\nNo.", DEEPSEEK_END, None, 2),
    "gptoss": (HARMONY, "<|return|>", "No.", 2),
    "glm5_3": ("Hm.</think>Yes.", "<|user|>", None, 1),
    "llama3_2": ("It is 7 x 13.", "<|eot_id|>", None, 2),  # In history, the header's two line breaks no longer merge.
}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with faulty_server() as server:
        yield server


def answering(tmp_path, target, *records):
    prompts = write_lines(tmp_path / "prompts.jsonl", records)
    return [f"target.name={target}", f"output_dir={tmp_path / 'run'}", f"generate.prompts={prompts}", "data.workers=1"]


def memorising(tmp_path, name, answers, **generation_config):
    """`answers` are (prompt's tokens, text)."""
    exchanges = [(prompt, letter_by_letter(tokenizer_for(name), text)) for prompt, text in answers]
    return save_memorising_target(tmp_path / "target", name, exchanges, **generation_config)


@pytest.mark.parametrize("name", ANSWERS)
def test_training_sees_what_the_target_read_and_wrote(tmp_path, name):
    text, stop, history, rows = ANSWERS[name]
    logged = {"messages": [ASKED, assistant(history or text), AGAIN]}
    answers = [(served_prompt(name, logged, turn), text + stop) for turn in (1, 3)]
    settings = answering(tmp_path, memorising(tmp_path, name, answers), {"turns": ["Is 91 prime?", "And 97?"]})
    (row,) = generated_rows(*settings)
    assert [message["content"] for message in row["messages"]] == ["Is 91 prime?", text, "And 97?", text]
    assert row["messages"][1]["token_ids"] == letter_by_letter(tokenizer_for(name), text + stop)
    found, manifest = trained_answers(*settings)
    assert (found, manifest.conversations, manifest.notes) == (answers, rows, {})
    assert manifest.tokens == sum(len(p + row["messages"][1]["token_ids"]) for p, _ in answers[-rows:])
    if rows == 1:  # Then no id is stored twice.
        assert manifest.tokens == sum(len(m["prompt_token_ids"] + m["token_ids"]) for m in row["messages"][1::2])


def test_an_answer_cut_off_in_its_reasoning_stays_so(tmp_path):
    prompt = served_prompt("qwen3", {"messages": [ASKED]}, 1)
    target = memorising(tmp_path, "qwen3", [(prompt, "<think>\nTry seven, then")])
    settings = [*answering(tmp_path, target, {"messages": [ASKED]}), "generate.max_new_tokens=11"]
    assert generated_rows(*settings)[0]["finish_reason"] == "length"
    assert trained_answers(*settings)[0] == [(prompt, "<think>\nTry seven")]


def test_a_self_written_prompt_ends_with_the_users_turn(tmp_path):
    tokenizer, prompt = tokenizer_for("gptoss"), served_prompt("gptoss", {"messages": [ASKED]}, 1)
    opening = tokenizer.encode(tokenizer.decode(prompt).partition("Is 91")[0])
    answers = [(opening, "Is 91 prime?<|end|><|start|>assistant"), (prompt, HARMONY + "<|return|>")]
    settings = [f"target.name={memorising(tmp_path, 'gptoss', answers)}", f"output_dir={tmp_path / 'run'}"]
    (row,) = generated_rows(*settings, "generate.num_prompts=1")
    assert [message["content"] for message in row["messages"]] == ["Is 91 prime?", HARMONY]


def test_each_turn_of_an_agents_trace_is_answered_in_its_logged_context(tmp_path):
    pending = {"messages": [ASKED, call(), result()], "tools": TOOLS, **OFF}
    answers = [(served_prompt("qwen3", pending, 1), JSON_CALL), (served_prompt("qwen3", pending, 3), "No.<|im_end|>")]
    whole = pending | {"messages": [*pending["messages"], assistant("A logged answer.")]}
    settings = answering(tmp_path, memorising(tmp_path, "qwen3", answers), pending, whole)
    rows = generated_rows(*settings)
    for row in rows:
        asked, logged, given, last = row["messages"]
        assert logged.pop("regenerated")["content"] == JSON_CALL.removesuffix("<|im_end|>")
        assert [asked, logged, given, last["content"]] == [ASKED, call() | {"weight": 0}, result(), "No."]
    assert trained_answers(*settings)[0] == answers  # The two traces are equal, and so are merged.


@pytest.mark.parametrize(
    ("messages", "asked", "contents"),
    [
        ([user("a"), user("b")], [2], ["a", "b", "re: b"]),
        ([user("a"), assistant("x"), assistant("y"), user("b")], [1, 3], ["a", "re: a", "b", "re: b"]),
        ([user("a"), assistant("x", weight=0), user("b"), assistant("y")], [3], ["a", "x", "b", "re: b"]),
        ([assistant("Hello."), user("a")], [2], ["Hello.", "a", "re: a"]),
        (
            [user("a"), call(), result(), assistant("x"), user("b")],
            [1, 3, 5],
            ["a", None, "Result 0", "x", "b", "re: b"],
        ),
    ],
    ids=["two users", "an answer in two messages", "weight 0", "a greeting", "a trace"],
)
def test_which_turns_are_answered(tiny_target, server, tmp_path, messages, asked, contents):
    (row,) = generated_rows(*answering(tmp_path, tiny_target, {"messages": messages}), server.setting)
    assert [len(request["messages"]) for request in server.requests] == asked
    assert [message["content"] for message in row["messages"]] == contents


def test_a_server_is_sent_all_that_shapes_the_answer(server, tmp_path):
    target = save_target(tmp_path / "target")
    (target / "generation_config.json").write_text(json.dumps({"top_k": 20, "repetition_penalty": 1.1, "top_p": 0.8}))
    record = {"messages": [ASKED, call() | {"weight": 0}, result()], "tools": TOOLS, "reasoning_effort": "high", **OFF}
    settings = [*answering(tmp_path, target, record), server.setting, "+data.template_args.own=1", "generate.min_p=0.1"]
    (row,) = generated_rows(*settings)
    (request,) = server.requests
    assert request["messages"] == [ASKED, call(), result()]
    assert request["chat_template_kwargs"] == {"own": 1, **OFF["chat_template_kwargs"]}
    assert (request["tools"], request["reasoning_effort"], request["return_token_ids"]) == (TOOLS, "high", True)
    sampling = {"temperature": 0, "top_p": 1, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    assert {key: request[key] for key in sampling} == sampling
    assert (row["reasoning_effort"], row["chat_template_kwargs"]) == ("high", OFF["chat_template_kwargs"])


def test_the_local_decoder_takes_the_models_repetition_penalty(tmp_path):
    target, tokenizer = save_target(tmp_path / "target"), byte_tokenizer()
    (target / "generation_config.json").write_text(json.dumps({"repetition_penalty": 3.0}))
    prompt = tokenizer.apply_chat_template([ASKED], add_generation_prompt=True, return_dict=False)
    expected = AutoModelForCausalLM.from_pretrained(target).generate(torch.tensor([prompt]), max_new_tokens=20)
    settings = [*answering(tmp_path, target, {"messages": [ASKED]}), "generate.max_new_tokens=20"]
    found = generated_rows(*settings)[0]["messages"][1]["token_ids"]
    assert found == expected[0, len(prompt) :].tolist()
    without = generated_rows(*settings, "generate.repetition_penalty=1", f"output_dir={tmp_path / 'other'}")
    assert without[0]["messages"][1]["token_ids"] != found


def test_a_servers_ids_are_the_truth(tiny_target, server, tmp_path, log):
    def with_ids(_, answer):
        answer["prompt_token_ids"] = [7, 8, 9]
        answer["choices"][0] |= {"token_ids": byte_tokenizer().encode("<|end|>re: a"), "finish_reason": "repetition"}

    server.amend = with_ids
    settings = [*answering(tmp_path, tiny_target, {"prompt": "a"}), server.setting]
    assert generated_rows(*settings)[0]["finish_reason"] == "length"
    assert trained_answers(*settings)[0] == [([7, 8, 9], "<|end|>re: a")]
    assert "no token ids" not in log.text


def test_a_server_that_returns_no_ids_is_named_once(tiny_target, server, tmp_path, log):
    settings = [*answering(tmp_path, tiny_target, {"prompt": "a"}, {"prompt": "b"}), server.setting]
    generated_rows(*settings)
    assert log.text.count("The server returns no token ids") == 1
    assert [text for _, text in trained_answers(*settings)[0]] == ["re: a<|im_end|>", "re: b<|im_end|>"]


def test_a_server_without_its_tool_flags_is_told_them_even_when_skipping(tiny_target, server, tmp_path):
    settings = answering(tmp_path, tiny_target, {"messages": [user("no tool flags")], "tools": TOOLS})
    with pytest.raises(api.UserError, match="start vLLM with --enable-auto-tool-choice --tool-call-parser NAME"):
        generated_rows(*settings, server.setting, "data.on_bad_record=skip")


def test_a_templates_date_stays_the_day_on_which_the_run_began(tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr(chat, "date", type("date", (date,), {"today": staticmethod(lambda: date(2020, 2, day))}))

    target = save_target(tmp_path / "target", template="{{ strftime_now('%d %b') }}" + CHATML)
    settings = [*answering(tmp_path, target, {"messages": [ASKED, assistant("No.")]}), "generate.max_new_tokens=2"]
    logged = [*settings, "generate.prompts=null", f"data.train={tmp_path / 'prompts.jsonl'}"]
    on(3)
    first_day = trained_answers(*logged)[1].fingerprint
    on(4)
    assert byte_tokenizer().decode(generated_rows(*settings)[0]["messages"][1]["prompt_token_ids"][:6]) == "03 Feb"
    assert trained_answers(*logged, f"data.cache_dir={tmp_path / 'empty'}")[1].fingerprint == first_day
    another_run = [f"output_dir={tmp_path / 'other'}", f"data.cache_dir={tmp_path / 'run' / 'cache'}"]
    assert trained_answers(*logged, *another_run)[1].fingerprint != first_day
