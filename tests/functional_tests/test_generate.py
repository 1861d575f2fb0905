"""Generation: locally, and through a server on loopback that fails in every way."""

import asyncio
import json
import signal
import time
from collections import Counter
from email.utils import formatdate

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_ext import api
from megatron_ext.generation.client import seconds_to_wait
from tests.support.ranks import on_ranks
from tests.support.runs import recipe, started, train, wait_until
from tests.support.server import FAULTS, KEY, faulty_server
from tests.support.targets import byte_tokenizer, save_target, write_lines

KEYED = "generate.api_key_env=OPENAI_API_KEY"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with faulty_server() as server:
        yield server


@pytest.fixture
def asking(tiny_target, tmp_path):
    def settings(*prompts):
        path = write_lines(tmp_path / "prompts.jsonl", [{"turns": prompt.split("|")} for prompt in prompts])
        return [f"target.name={tiny_target}", f"output_dir={tmp_path / 'run'}", f"generate.prompts={path}"]

    return settings


def generate(*overrides):
    return [json.loads(line) for line in api.generate(api.load_config(overrides)).read_bytes().splitlines()]


def generate_on_rank(_, overrides):
    return generate(*overrides)


def texts(row):
    return [message["content"] for message in row["messages"]]


def test_local_answers_are_the_models_own_turn_by_turn(asking, tmp_path):
    folder = save_target(tmp_path / "target", vocab_size=268)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), byte_tokenizer()
    found = generate(*asking("a|b", "a longer one|c", "d"), f"target.name={folder}", "generate.max_new_tokens=100")
    for row in found:
        for turn in range(1, len(row["messages"]), 2):
            prompt = tokenizer.apply_chat_template(
                row["messages"][:turn], add_generation_prompt=True, return_dict=False
            )
            answer = model.generate(torch.tensor([prompt]), max_new_tokens=100, do_sample=False)[
                0, len(prompt) :
            ].tolist()
            assert row["messages"][turn]["content"] == tokenizer.decode(answer).removesuffix("<|im_end|>")
        assert (row["finish_reason"] == "stop") == (answer[-1] == tokenizer.eos_token_id)


def test_sampling_does_not_depend_on_batches_or_ranks(asking, tmp_path):
    settings = [*asking(*"abcde"), "generate.temperature=1", "generate.top_p=0.9", "generate.max_new_tokens=8"]
    alone = generate(*settings)
    assert (
        on_ranks(2, generate_on_rank, [*settings, "generate.batch_size=2", f"output_dir={tmp_path / 'two'}"])[0]
        == alone
    )
    assert generate(*settings, "train.seed=1", f"output_dir={tmp_path / 'other'}") != alone


def test_a_model_name_alone_is_enough_for_a_draft(tiny_run, tmp_path):
    small = ["generate.num_prompts=6", "generate.max_prompt_tokens=8", "generate.max_new_tokens=8"]
    assert train(*tiny_run, "data.train=null", *small).draft.is_dir()
    assert len({texts(row)[0] for row in generate(*tiny_run, "data.train=null", *small)}) == 6


def test_every_fault_is_retried_with_bounded_concurrency(asking, server, log):
    prompts = [*FAULTS, "one|two", "long|never asked", *map(str, range(20))]
    found = generate(*asking(*prompts), server.setting, KEYED, "generate.concurrency=3", "generate.timeout_s=2")
    *retried, turns, long = found[: len(FAULTS) + 2]
    assert [texts(row) for row in retried] == [[fault, f"re: {fault}"] for fault in FAULTS]
    assert (texts(turns), turns["finish_reason"]) == (["one", "re: one", "two", "re: two"], "stop")
    assert (texts(long), long["finish_reason"]) == (["long", "re: long"], "length")
    assert "no whole answer within generate.timeout_s=2" in log.text
    assert 1 < server.most_active <= 3
    assert "HTTP 500 Busy, [key]" in log.text
    assert KEY not in log.text


def test_a_server_writes_prompts_too(tiny_target, server, tmp_path):
    found = generate(f"target.name={tiny_target}", f"output_dir={tmp_path}", server.setting, "generate.num_prompts=4")
    assert len({texts(row)[0] for row in found}) == 4
    assert all(texts(row)[1] == f"re: {texts(row)[0]}" for row in found)


def test_retries_are_bounded_and_a_refusal_is_not_retried(asking, server):
    server.always = True
    with pytest.raises(api.UserError, match="prompt 1: HTTP 500"):
        generate(*asking("500"), server.setting, "generate.retries=1")
    server.key = "another"
    output = recipe("generate", *asking("a"), server.setting, KEYED, succeeds=False, env={"OPENAI_API_KEY": KEY})
    assert "HTTP 401" in output
    assert KEY not in output
    assert server.asked == {"500": 2, "a": 1}


def test_a_kill_loses_and_repeats_nothing(asking, server, tmp_path):
    prompts, server.held = list(map(str, range(30))), {"10", "11"}
    settings = [*asking(*prompts), server.setting, "generate.concurrency=2"]
    with started("generate", settings, tmp_path, env={"OPENAI_API_KEY": KEY}):
        wait_until(lambda: server.held <= set(server.asked))
    with next(tmp_path.glob("run/*.parts/*.answers")).open("a") as part:
        part.write('{"index": 10, "mess')
    server.release.set()
    with pytest.raises(api.UserError, match=r"generate\.temperature was 0\.0"):
        generate(*settings, "generate.temperature=1")
    assert [texts(row)[0] for row in generate(*settings)] == prompts
    assert server.asked == Counter([*prompts, "10", "11"])


def test_a_file_of_the_users_is_never_overwritten(asking, tmp_path):
    with pytest.raises(api.UserError, match="already exists"):
        generate(*asking("a"), f"generate.output={tmp_path / 'prompts.jsonl'}")


def test_answers_whose_settings_are_lost_are_not_mixed_with_new_ones(asking, server, tmp_path):
    settings = [*asking("a", "too long"), server.setting, "generate.concurrency=1"]
    with pytest.raises(api.UserError, match="refused prompt 2"):
        generate(*settings)
    next(tmp_path.glob("run/*.parts/settings.json")).unlink()
    with pytest.raises(api.UserError, match=r"\.answers already exists, and without .*settings\.json"):
        generate(*settings, "generate.temperature=1")


def test_a_prompt_that_the_server_refuses_stops_the_run_or_is_skipped(asking, server):
    settings = [*asking("a", "too long", "b"), server.setting]
    with pytest.raises(api.UserError, match=r"refused prompt 2: HTTP 400 This exceeds.*on_bad_record=skip"):
        generate(*settings)
    assert [texts(row)[0] for row in generate(*settings, "data.on_bad_record=skip")] == ["a", "b"]


def test_retry_after_may_be_a_fraction_or_a_date():
    assert [seconds_to_wait(header, otherwise=7) for header in ("1.5", "-1", "soon", "")] == [1.5, 0, 7, 7]
    assert 500 < seconds_to_wait(formatdate(time.time() + 1000, usegmt=True), otherwise=7) <= 1000


def test_a_signal_is_heard_while_the_server_hangs(asking, server, tmp_path):
    server.held = {"a"}
    with started("generate", [*asking("a"), server.setting], tmp_path, env={"OPENAI_API_KEY": KEY}) as (process,):
        wait_until(lambda: server.asked)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: process.poll() is not None, seconds=200)
    assert server.active == 1
    assert "SIGTERM" in (tmp_path / "rank-0.log").read_text()


def test_a_server_can_be_asked_from_a_running_event_loop(asking, server):
    async def in_a_notebook():
        return generate(*asking("a"), server.setting)

    assert texts(asyncio.run(in_a_notebook())[0]) == ["a", "re: a"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"message": {"content": None}}, "has no content"), ({"finish_reason": "content_filter"}, "content filter")],
)
def test_a_null_or_filtered_answer_is_no_answer(asking, server, change, cause):
    server.amend = lambda request, answer: answer["choices"][0].update(change)
    with pytest.raises(api.UserError, match=f"refused prompt 1: .*{cause}"):
        generate(*asking("a"), server.setting)


def test_skipped_prompts_are_asked_again_until_a_run_has_a_checkpoint(asking, server, tmp_path, log):
    settings = [
        *asking(*"abcde"),
        server.setting,
        "data.on_bad_record=skip",
        f"generate.output={tmp_path / 'out.jsonl'}",
    ]

    def answered(refused, *more):
        server.refused = set(refused)
        return "".join(texts(row)[0] for row in generate(*settings, *more))

    with pytest.raises(api.UserError, match="Only 2 of 5 prompts got an answer"):
        answered("abc")
    assert answered("ab") == "cde"
    server.key = "another"
    assert answered("") == "cde"
    assert "The skipped prompts stay skipped" in log.text
    server.key = KEY
    assert answered("b") == "acde"
    (tmp_path / "run" / "checkpoints" / "step-00000001").mkdir(parents=True)
    assert answered("", f"output_dir={tmp_path / 'another run'}") == "acde"
    assert (server.asked["d"], server.asked["e"]) == (1, 1)


def test_answers_are_tied_to_the_model(asking, server, tmp_path):
    settings = [*asking("a"), f"target.name={save_target(tmp_path / 'target')}"]
    served = generate(*settings, server.setting, "generate.model=one")
    assert generate(*settings) == served
    with pytest.raises(api.UserError, match=r"generate\.model was one and is now two"):
        generate(*settings, server.setting, "generate.model=two")
    save_target(tmp_path / "target", seed=1)
    with pytest.raises(api.UserError, match="the target's weights was"):
        generate(*settings)
    (tmp_path / "target" / "model.safetensors").unlink()
    with pytest.raises(api.UserError, match=r"target\.revision was None and is now v2"):
        generate(*settings, server.setting, "generate.model=one", "target.revision=v2")


def test_a_shortened_or_damaged_output_is_named_and_made_whole(asking, server, tmp_path, log):
    settings, output = [*asking(*"abcd"), server.setting], tmp_path / "run" / "conversations.jsonl"
    whole, parts = generate(*settings), output.with_suffix(".jsonl.parts")
    output.write_bytes(output.read_bytes()[:-20].replace(b"re: b", bytes(5)))
    with pytest.raises(api.UserError, match=r"has 3 of the 4 conversations.*part\.jsonl"):
        generate(*settings)
    output.rename(parts / "part.jsonl")
    assert generate(*settings) == whole
    assert server.asked == Counter("abcdbd")
    assert "part.jsonl, line 2 is damaged" in log.text
    (parts / "settings.json").write_text("{")
    with pytest.raises(api.UserError, match=r"settings\.json is damaged"):
        generate(*settings)


def test_a_changed_letter_in_an_answer_is_noticed_before_and_after_it_is_published(asking, server, tmp_path, log):
    settings, server.refused = [*asking(*"abc"), server.setting, "generate.concurrency=1"], {"c"}
    with pytest.raises(api.UserError, match="refused prompt 3"):
        generate(*settings)
    (part,), server.refused = tmp_path.glob("run/*.parts/*.answers"), set()
    part.write_bytes(part.read_bytes().replace(b"re: b", b"re: x"))
    assert [texts(row)[1] for row in generate(*settings)] == ["re: a", "re: b", "re: c"]
    assert "line 2 is damaged" in log.text
    output = tmp_path / "run" / "conversations.jsonl"
    output.write_bytes(output.read_bytes().replace(b"re: b", b"re: x"))
    with pytest.raises(api.UserError, match=r"conversations\.jsonl is not as it was written"):
        generate(*settings)
