import re
import shutil

import pytest

from tests.support.runs import recipe, train
from tests.support.targets import write_lines


@pytest.fixture
def no_weights(tiny_target, tmp_path):
    return shutil.copytree(tiny_target, tmp_path / "target", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.slow
def test_logs_are_tokenised_and_shown_with_no_weights_and_training_finds_the_tokens(tiny_run, no_weights, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "notes.md").write_text("Collected on Monday.")
    asked = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "old"), ("user", "b"))]
    reply = {"choices": [{"message": {"role": "assistant", "content": "new\x1b"}, "finish_reason": "stop"}]}
    write_lines(logs / "in.jsonl", [{"custom_id": n, "body": {"messages": asked}, "team": "red"} for n in range(30)])
    write_lines(logs / "out.jsonl", [{"custom_id": n, "response": {"body": reply}} for n in range(1, 30)])
    settings = [*tiny_run, f"data.train={logs}"]
    # A fresh process lists what it imports.
    output = recipe("prepare_data", *settings, f"target.name={no_weights}", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition(" ")[2] for line in output.splitlines() if line.startswith("import time:")}
    assert "transformers" in imported
    assert not imported & {"megatron", "megatron.core"}
    sample = (tmp_path / "run" / "data_sample.txt").read_text()
    for said in ("29 conversations", "notes.md (not a data file)", "'team' (30 records)", "no result (1 record)"):
        assert said in output
        assert said in sample
    rows = sample.split("\n--- ")[1:]
    assert len(rows) == 20
    assert rows[-1].startswith(f"{logs / 'in.jsonl'}, line 30: ")
    assert all(row.count("[[") == 1 and "assistant\n[[new\\x1b<|im_end|>]]" in row for row in rows)
    (tokens,) = tmp_path.glob("run/cache/corpus-*/tokens.bin")
    written = tokens.stat().st_mtime_ns
    train(*settings, "train.max_steps=1")
    assert [path.stat().st_mtime_ns for path in tmp_path.glob("run/cache/corpus-*/tokens.bin")] == [written]


def test_prompts_are_checked_and_shown_but_not_answered(tiny_run, no_weights, tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt,passage\nWhy?,Because.\nHow?,\n")
    settings = [*tiny_run, f"target.name={no_weights}", "data.train=null"]
    output = recipe("prepare_data", *settings, f"generate.prompts={tmp_path / 'prompts.csv'}")
    assert "Prompts: 2," in output
    assert "Ignored the field 'passage' (1 record)" in output
    assert "How?<|im_end|>\n<|im_start|>assistant\n" in (tmp_path / "run" / "data_sample.txt").read_text()
    assert "no data to prepare" in recipe("prepare_data", *settings, succeeds=False)


def test_a_dry_run_plans_for_the_prompts_that_are_given(tiny_run, no_weights, tmp_path):
    settings = [*tiny_run, f"target.name={no_weights}", "data.train=null", "generate.max_new_tokens=8", "dry_run=true"]

    def plan(prompts):
        path = write_lines(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
        return recipe("train", *settings, f"generate.prompts={path}", succeeds=all(prompts))

    short, long = plan(["a"] * 5000), plan(["a" * 200] * 5000)
    assert "assumes 5,000 answers of 5 tokens" in short
    minutes = [float(re.search(r"the target's pass ([\d.]+)", output)[1]) for output in (short, long)]
    assert minutes[0] < minutes[1]
    assert "prompts.jsonl, line 2" in plan(["a", None])
    assert "assumes 70 answers" in recipe("train", *settings, "generate.num_prompts=70")


def test_logged_answers_beside_prompts_are_checked_and_counted_before_any_is_answered(tiny_run, no_weights, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "Why?"}, {"prompt": "How?"}])
    logs = write_lines(tmp_path / "logs.jsonl", [{"prompt": f"{n}?", "response": "Because."} for n in range(7)])
    settings = [*tiny_run, f"target.name={no_weights}", f"data.train={logs}", f"generate.prompts={prompts}"]
    output = recipe("prepare_data", *settings)
    assert ("Data: 7 conversations" in output, "Prompts: 2," in output) == (True, True)
    assert all(part in (tmp_path / "run" / "data_sample.txt").read_text() for part in ("[[Because.", "How?"))
    assert "assumes 9 answers" in recipe("train", *settings, "dry_run=true")
    logs.write_text(logs.read_text() + "{\n")
    assert "logs.jsonl, line 8" in recipe("prepare_data", *settings, succeeds=False)
