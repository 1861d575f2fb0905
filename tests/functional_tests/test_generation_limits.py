"""What `generate` leaves out, what it uses again, and how it stops."""

import json
import shutil

import pytest

from megatron_ext import api
from megatron_ext.backends.flags import numerics_flags
from megatron_ext.errors import Interrupted
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.generation.limits import Window
from megatron_ext.target.model import Target
from megatron_ext.training.preemption import StopRequest
from tests.functional_tests.test_generate import asking, generate, server, texts  # noqa: F401
from tests.support.runs import ROOT
from tests.support.targets import save_target

pytestmark = pytest.mark.slow

# ruff: noqa: F811


@pytest.fixture
def passes(monkeypatch):
    """The width of each pass that a decoder makes. Only those are given a mask."""
    widths, run = [], Target.run

    def counted(self, tokens, *args, **inputs):
        states = run(self, tokens, *args, **inputs)
        widths.extend([tokens.shape[1]] if "attention_mask" in inputs else [])
        return states

    monkeypatch.setattr(Target, "run", counted)
    return widths


def test_a_prompt_beyond_the_context_is_named_and_never_read(asking, passes, log):
    found = generate(*asking("a", "b" * 200_000, "c", "d" * 5_000, "e"), "generate.max_new_tokens=2")
    assert [(row["index"], texts(row)[0]) for row in found] == [(0, "a"), (2, "c"), (4, "e")]
    assert max(passes) < 100
    (warning,) = [line for line in log.messages if "They are left out" in line]
    assert "2 of 5 prompts leave no room for an answer in the target's context of 512" in warning
    assert all(part in warning for part in ("prompts.jsonl, line 2 (200,0", "prompts.jsonl, line 4 (5,0"))


def test_if_most_are_too_long_nothing_is_asked(asking, server):
    with pytest.raises(api.UserError, match=r"2 of 3 .* in data\.max_length=64: .*line 1 .*Raise data\.max_length"):
        generate(*asking("a" * 99, "b" * 99, "c"), server.setting, "data.max_length=64")
    assert not server.asked


def test_an_answer_ends_with_the_context(asking, server, tmp_path):
    settings = [*asking("a" * 480, "b"), "generate.max_new_tokens=40"]
    long, short = (row["messages"][1] for row in generate(*settings))
    assert (len(long["prompt_token_ids"] + long["token_ids"]), len(short["token_ids"])) == (512, 40)
    generate(*settings, server.setting, f"output_dir={tmp_path / 'served'}")
    assert sorted(request["max_tokens"] for request in server.requests) == [len(long["token_ids"]), 40]


def test_a_later_turn_that_is_too_long_is_not_asked_locally(asking, passes, log):
    (row,) = generate(
        *asking("a|" + "b" * 600), "generate.temperature=1", "generate.max_new_tokens=400", "train.seed=1"
    )
    assert (len(row["messages"]), row["finish_reason"]) == (2, "stop")
    assert row["next_prompt_tokens"] > 600 > max(passes)
    assert "1 conversations end early" in log.text


def test_a_higher_limit_asks_only_for_what_has_come_to_fit(asking, server, tmp_path):
    long = "x" * 100
    settings = [*asking("a", long, f"b|{long}!|c", "d"), server.setting]

    def turns(max_length):
        return [len(row["messages"]) // 2 for row in generate(*settings, f"data.max_length={max_length}")]

    assert turns(90) == turns(80) == turns(91) == [1, 1, 1]
    assert server.asked == dict.fromkeys("abd", 1)
    assert turns(500) == turns(90) == [1, 1, 3, 1]
    assert server.asked == {"a": 1, long: 1, "b": 2, f"{long}!": 1, "c": 1, "d": 1}


def test_a_stop_is_heard_within_a_batch_and_loses_no_finished_answer(asking, passes, tmp_path, monkeypatch):
    settings = [*asking("a" * 490, "b"), "generate.max_new_tokens=40"]
    with monkeypatch.context() as changes:
        changes.setattr(StopRequest, "reason", lambda _: "the time limit" if len(passes) >= 20 else None)
        with pytest.raises(Interrupted, match="the time limit"):
            generate(*settings)
    assert len(passes) == 20
    (part,) = tmp_path.glob("run/*.parts/*.answers")
    assert [json.loads(line[9:])["index"] for line in part.read_bytes().splitlines()] == [0]
    assert generate(*settings) == generate(*settings, f"output_dir={tmp_path / 'unbroken'}")


def test_answers_are_tied_to_how_the_target_is_run(asking, server, tmp_path):
    target = save_target(tmp_path / "target")
    settings = [*asking("a"), f"target.name={target}", "generate.max_new_tokens=2"]
    first = generate(*settings)
    engine = "engine.python=/never/started"
    assert generate(*settings, "target.dtype=float32", engine, "engine.args=[--max-num-seqs,8]") == first
    for changes, cause in [
        (["target.dtype=bfloat16"], "target.dtype was float32 and is now bfloat16"),
        ([engine, "engine.args=[--quantization,fp8]"], "is now --quantization fp8"),
        ([server.setting], "what answers was the run itself and is now generate.server"),
    ]:
        with pytest.raises(api.UserError, match=cause):
            generate(*settings, *changes)
    (target / "generation_config.json").write_text('{"eos_token_id": 7}')
    with pytest.raises(api.UserError, match="the stop tokens was"):
        generate(*settings)


def test_a_servers_answers_are_not_mixed_with_the_runs_own(asking, server):
    settings = [*asking("a", "too long"), "generate.concurrency=1"]
    with pytest.raises(api.UserError, match="refused prompt 2"):
        generate(*settings, server.setting)
    with pytest.raises(api.UserError, match=r"what answers was generate\.server"):
        generate(*settings)


def test_engine_flags_are_told_apart_by_what_they_compute_and_keep_no_secret():
    spelt = ["--kv_cache_dtype=fp8", "--api-key", "secret", "--no-enable-log-requests", "-O3", "--quantization", "fp8"]
    assert numerics_flags(spelt) == "--kv-cache-dtype fp8 --quantization fp8"
    one, two = (numerics_flags(["--hf-overrides", f'{{"key": "{word}"}}']) for word in ("secret", "another"))
    assert one != two
    assert "secret" not in one
    assert numerics_flags(["--logits-processors", "a"]) == "--logits-processors a"


def test_the_window_follows_what_a_server_can_hold():
    config = GenerateConfig(timeout_s=100)
    known, unknown = Window.for_server(config, 256), Window.for_server(config)
    fixed = Window.for_server(GenerateConfig(concurrency=3))
    assert (known.size, unknown.size) == (256, 32)
    for window in (known, unknown, fixed) * 600:
        window.note(1, retried=0)
    assert (known.size, unknown.size, fixed.size) == (256, 512, 3)
    unknown.note(1, retried=1)
    assert unknown.size == 256
    for _ in range(1000):  # It gives four answers a second, and queues the rest.
        unknown.note(unknown.size / 4, retried=1)
    assert unknown.size in (99, 100)


def test_version_4_goes_on_from_what_it_stored(tmp_path, monkeypatch):
    stored = ROOT / "tests" / "stored"
    shutil.copytree(stored / "v4_generating", tmp_path, dirs_exist_ok=True)
    shutil.copytree(stored / "v1" / "target", tmp_path / "target")
    monkeypatch.chdir(tmp_path)
    settings = ["target.name=target", "generate.prompts=prompts.jsonl", "generate.max_new_tokens=4", "output_dir=run"]
    before = generate(*settings, "data.max_length=64")
    assert [row["index"] for row in before] == [0, 2]
    first, second, third = generate(*settings)
    assert ([first, third], second["index"]) == (before, 1)
