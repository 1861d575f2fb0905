"""The main job, as users run it."""

import json
import os
import pty
import shlex
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed import run as torchrun

from megatron_ext import api
from tests.support.runs import ENVIRONMENT, ROOT, Forked, column, command, draft_difference, recipe, rows, train
from tests.support.targets import greedy_rows, save_target, write_lines

GOLDEN = json.loads((ROOT / "tests" / "functional_tests" / "golden_losses.json").read_text())


@pytest.fixture(scope="module")
def finished(plain_settings, tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "a run's $folder"
    settings = [*plain_settings, f"output_dir={folder}", f"data.eval={tiny_data[1]}", "train.epochs=2"]
    settings += ["draft.fc_norm=false", "draft.norm_output=false", "draft.freeze_head=false", "draft.taps=[2,3,4]"]
    extras = [
        "eval.every=4",
        "checkpoint.keep=1",
        "log.tensorboard=true",
        "log.wandb_project=test",
        "log.profile_steps=[2]",
    ]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return folder, settings, recipe("train_eagle3", *settings, *extras, env=offline)


def test_the_loss_follows_the_golden_curve(finished):
    assert column(finished[0], "loss") == pytest.approx(GOLDEN, rel=1e-4)


def test_every_step_is_logged_the_short_ones_too(finished, tiny_data):
    folder, _, log = finished
    lines = map(json.loads, tiny_data[0].read_text().splitlines())
    supervised = sum(len(m["content"]) + 1 for row in lines for m in row["messages"] if m["role"] == "assistant")
    assert column(folder, "step") == list(range(1, 11))
    assert sum(column(folder, "tokens")[:5]) == sum(column(folder, "tokens")[5:]) == supervised
    assert all(
        row[key] > 0 for row in rows(folder) for key in ("lr", "grad_norm", "param_norm", "tokens_per_s", "tflops")
    )
    assert "step 10/10 | loss" in log
    assert "\r" not in log


def test_the_folder_has_all_that_a_run_leaves(finished):
    folder, _, log = finished
    report = json.loads((folder / "eval.json").read_text())
    assert report["acceptance_length"] == pytest.approx(1 + sum(report["accepted_per_position"]) / report["rounds"])
    assert sum(part["rounds"] for part in report["by_group"].values()) == report["rounds"]
    assert set(report["by_group"]) == {"even", "odd"}
    assert report["by_chain_length"][2]["accepted_per_position"] == report["accepted_per_position"]
    assert rows(folder)[-1]["eval_acceptance_length"] == pytest.approx(report["acceptance_length"], abs=0.06)
    assert [row["step"] for row in rows(folder) if "eval_rounds" in row] == [4, 8, 10]
    assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["epochs"] == 2
    assert json.loads((folder / "versions.json").read_text())["torch"] == torch.__version__.partition("+")[0]
    assert json.loads((folder / "traces" / "step-2-rank-0.json").read_text())["traceEvents"]
    serve = next(line for line in log.splitlines() if line.startswith("vllm serve"))
    assert json.loads(shlex.split(serve)[-1])["model"] == str(folder / "draft")
    card = (folder / "draft" / "README.md").read_text()
    assert all(part in card for part in ("vllm serve", "sglang.launch_server", "train.jsonl", "with 3 draft tokens"))


def test_the_trackers_have_the_run(finished):
    events = EventAccumulator(str(finished[0] / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(finished[0], "loss"))
    assert b"grad_norm" in next(finished[0].glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_export_and_evaluate_alone_give_the_same_draft_and_figures(finished, tmp_path):
    folder, settings, _ = finished
    recipe("export", f"checkpoint.path={folder / 'checkpoints' / 'step-00000010'}", f"output_dir={tmp_path}")
    assert draft_difference(tmp_path, folder) == 0
    log = recipe("evaluate", *settings, f"output_dir={tmp_path}", "eval.temperatures=[0.7]")
    found, expected = (json.loads((place / "eval.json").read_text()) for place in (tmp_path, folder))
    assert (found["rounds"], found["accepted_per_position"]) == (expected["rounds"], expected["accepted_per_position"])
    count = found["recommended"][1]["num_draft_tokens"]
    assert f"at temperature 0.7, {f'serve num_speculative_tokens={count}' if count else 'no chain length gains'}" in log


@pytest.mark.slow
def test_torchrun_with_fsdp_and_a_sharded_target_gives_the_same_run(finished, tmp_path):
    folder, settings, _ = finished
    sharded = [f"output_dir={tmp_path}", "parallel=fsdp", "target.shard=true", "features.cache=never", "eval.every=4"]
    # The ranks are forked, and so spared the imports. test_docs.py starts them afresh.
    launcher = [sys.executable, torchrun.__file__, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launcher += ["--run-path", "--start-method=fork", *command("train_eagle3", *settings, *sharded)[1:]]
    assert Forked(launcher, {}, tmp_path / "log").wait(900) == 0, (tmp_path / "log").read_text()
    for key in ("loss", "grad_norm", "param_norm", "tokens"):
        assert column(tmp_path, key) == pytest.approx(column(folder, key), rel=1e-5)
    assert draft_difference(tmp_path, folder) < 1e-4
    found, expected = (json.loads((place / "eval.json").read_text()) for place in (tmp_path, folder))
    assert found["accepted_per_position"] == expected["accepted_per_position"]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_an_eta(plain_run):
    reader, terminal = pty.openpty()
    os.set_blocking(reader, False)
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal, check=True)
    short = command("train_eagle3", *plain_run, "train.max_steps=2")
    subprocess.run(short, stdout=subprocess.DEVNULL, stderr=terminal, env=ENVIRONMENT, check=True, timeout=900)
    shown = os.read(reader, 1 << 16).decode()
    assert "\rstep:  50%|" in shown
    assert "<00:" in shown


@pytest.mark.parametrize("arguments", [["--help"], ["train.epoch=1"], ["target.name=x", "data.train=nothing.jsonl"]])
def test_help_and_refusals_come_before_torch_is_imported(arguments):
    output = recipe("train_eagle3", *arguments, succeeds=arguments == ["--help"], env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in output.splitlines() if line.startswith("import time:")}
    said = [line for line in output.splitlines() if not line.startswith("import time:")]
    assert "hydra" in imported
    assert "torch" not in imported
    assert "epochs" in " ".join(said) if arguments == ["--help"] else [line[:6] for line in said] == ["error:"]


@pytest.mark.slow
def test_memorised_answers_are_accepted_nearly_whole_from_the_export_alone(plain_run, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word} for word in ("red", "fish", "sea")])
    draft = [
        "draft.taps=[1,4,6]",
        "draft.fc_norm=true",
        "draft.norm_output=true",
        "draft.vocab_size=288",
        "draft.head_init=random",
    ]
    target = save_target(tmp_path / "target", "granite", logits_scaling=0.02)  # Sure of each token.
    data = write_lines(tmp_path / "answers.jsonl", greedy_rows(target, ["red", "fish", "sea"], 24))
    result = train(
        *plain_run,
        *draft,
        f"target.name={target}",
        f"data.train={data}",
        f"data.eval={prompts}",
        "eval.seen=true",
        "train.max_steps=150",
        "log.every=50",
    )
    assert result.evaluation["acceptance_length"] > 3.8


def test_a_warm_start_on_other_text_keeps_the_vocabulary_and_taps(plain_run, tmp_path):
    first = train(
        *plain_run,
        "train.max_steps=2",
        "draft.vocab_size=16",
        "draft.taps=[1,2,5]",
        "draft.fc_norm=true",
        "draft.norm_output=true",
    ).draft
    other = write_lines(tmp_path / "other.jsonl", [{"prompt": "?", "completion": "XYZ 0123456789"}])
    again = [f"output_dir={tmp_path / 'second'}", f"data.train={other}", f"draft.path={first}", "optimizer.lr=1e-6"]
    second = train(*(key for key in plain_run if not key.startswith("draft.vocab_size")), *again).draft
    assert torch.equal(*(load_file(folder / "model.safetensors")["d2t"] for folder in (first, second)))
    assert (first / "config.json").read_text() == (second / "config.json").read_text()
    assert 0 < draft_difference(first.parent, second.parent) < 1e-4


def test_foreign_answers_are_warned_of(plain_run, log):
    train(*plain_run, "train.exit_after_steps=1")
    assert "far from what the target would say" in log.text


def test_a_failing_tracker_does_not_end_the_run(plain_run, tmp_path, log):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "tensorboard").touch()
    assert train(*plain_run, "log.tensorboard=true").draft.is_dir()
    assert "TensorBoard failed" in log.text


def test_running_out_of_memory_names_the_keys_to_change(plain_run, monkeypatch):
    monkeypatch.setattr("megatron_ext.eagle3.ttt.Chains.advance", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(api.UserError, match=r"Out of memory.*train\.micro_batch_tokens.*draft\.chunk_rows"):
        train(*plain_run)
