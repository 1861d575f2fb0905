"""Stops, kills, damage and full disks."""

import glob
import json
import os
import resource
import shutil
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from megatron_ext import api
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from tests.support.runs import ROOT, column, draft_difference, recipe, rows, started, train, wait_until
from tests.support.targets import conversations, save_target, write_lines

REPEATABLE = ("step", "loss", "lr", "grad_norm", "param_norm", "tokens")


def assert_same_run(folder, unbroken):
    assert [column(folder, key) for key in REPEATABLE] == [column(unbroken, key) for key in REPEATABLE]
    assert draft_difference(folder, unbroken) == 0


def saved_steps(folder):
    return [int(checkpoint.folder.name[5:]) for checkpoint in Checkpoints(folder / "checkpoints").all()]


@pytest.fixture(scope="module")
def unbroken(plain_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(*plain_settings, f"output_dir={folder}", "train.epochs=2")
    return folder


@pytest.fixture(scope="module")
def stopped_once(plain_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    settings = [*plain_settings, f"output_dir={folder / 'run'}", "train.epochs=2", "checkpoint.every=3"]
    assert train(*settings, "train.exit_after_steps=7").draft is None
    assert saved_steps(folder / "run") == [6, 7]
    (folder / "run").rename(folder / "kept")
    return folder, settings


@pytest.fixture
def stopped(stopped_once):
    """Mid-epoch, with checkpoints at steps 6 and 7. Each test gets a fresh copy, where the run was made."""
    folder, settings = stopped_once
    yield shutil.copytree(folder / "kept", folder / "run"), settings
    shutil.rmtree(folder / "run")


def test_the_same_command_resumes_bit_for_bit(stopped, unbroken):
    folder, settings = stopped
    for _ in range(2):
        train(*settings, "train.exit_after_steps=7")
        assert_same_run(folder, unbroken)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_byte, os.remove, lambda path: os.truncate(path, 10)])
@pytest.mark.parametrize("name", ["rank-00000.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(stopped, unbroken, log, name, damage):
    folder, settings = stopped
    damage(folder / "checkpoints" / "step-00000007" / name)
    train(*settings)
    assert "step-00000007 is damaged" in log.text
    assert (folder / "checkpoints" / "damaged-step-00000007").is_dir()
    assert_same_run(folder, unbroken)


def test_with_no_whole_checkpoint_nothing_is_overwritten(stopped):
    folder, settings = stopped
    for path in folder.glob("checkpoints/*/rank-*"):
        flip_a_byte(path)
    with pytest.raises(api.UserError, match="Every checkpoint"):
        train(*settings)
    assert len(rows(folder)) == 7


def test_another_run_in_the_folder_is_refused_with_the_difference(stopped, tmp_path):
    folder, settings = stopped
    before = (folder / "config.yaml").read_text()
    for override, difference in {
        f"data.train={write_lines(tmp_path / 'other.jsonl', conversations(22))}": "was 23 conversations.*is now 22",
        f"target.name={save_target(tmp_path / 'other', seed=1)}": "the target",
        "draft.vocab_size=100": "draft.vocab_size was 200 and is now 100",
        "draft.taps=[1,2,3]": r"draft.taps was \[2, 3, 4, 5\]",
        "train.global_batch_size=4": "global_batch_size was 5",
    }.items():
        with pytest.raises(api.UserError, match=difference):
            train(*settings, override)
    assert (saved_steps(folder), (folder / "config.yaml").read_text()) == ([6, 7], before)


def test_moved_copies_of_the_data_and_the_target_resume(stopped, unbroken, tiny_target, tiny_data, tmp_path):
    folder, settings = stopped
    (tmp_path / "copy.jsonl").write_bytes(tiny_data[0].read_bytes().replace(b"\n", b"\r\n"))
    train(
        *settings,
        f"data.train={tmp_path / 'copy.jsonl'}",
        f"target.name={shutil.copytree(tiny_target, tmp_path / 'copy')}",
    )
    assert_same_run(folder, unbroken)


@pytest.mark.slow
def test_a_full_disk_costs_no_checkpoint(stopped, unbroken):
    folder, settings = stopped
    no_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    assert "Step 9 can't be saved" in recipe("train_eagle3", *settings, succeeds=False, preexec_fn=no_room)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-00000006", "step-00000007"]
    train(*settings)
    assert_same_run(folder, unbroken)


@pytest.mark.slow
def test_kills_during_saves_and_a_second_live_run(plain_run, tmp_path):
    folder, settings = tmp_path / "run", [*plain_run, "train.epochs=8", "checkpoint.every=1", "checkpoint.keep=1"]
    for step, moment in ((3, "rank-*"), (12, "manifest.json")):
        with started("train_eagle3", settings, tmp_path) as (process,):
            wait_until(lambda step=step: len(rows(folder)) >= step)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(api.UserError, match=f"Another run is live.*process {process.pid}"):
                train(*settings)
            process.send_signal(signal.SIGCONT)
            while process.poll() is None and not glob.glob(f"{folder}/checkpoints/.step-*.partial/{moment}"):  # noqa: PTH207
                pass
            process.kill()
            assert process.wait() == -signal.SIGKILL
        assert Checkpoints(folder / "checkpoints").newest().manifest["step"] >= step - 1
    train(*settings)
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    assert_same_run(folder, tmp_path / "unbroken")
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000040"]


@pytest.mark.slow
def test_a_warning_to_one_rank_makes_all_save_at_one_step(plain_run, tmp_path):
    folder, marker = tmp_path / "run", {"MEGATRON_EAGLE_REQUEUE_FILE": str(tmp_path / "requeue")}
    with started("train_eagle3", [*plain_run, "train.epochs=9999"], tmp_path, ranks=2, env=marker) as processes:
        wait_until(lambda: rows(folder))
        processes[1].send_signal(signal.SIGUSR1)
        assert [process.wait(300) for process in processes] == [0, 0]
    assert saved_steps(folder) == column(folder, "step")[-1:]
    assert (tmp_path / "requeue").exists()


@pytest.mark.slow
def test_a_hung_rank_ends_the_job_and_the_log_shows_where(plain_run, tmp_path):
    settings = [*plain_run, "train.epochs=9999", "parallel.timeout_s=15"]
    with started("train_eagle3", settings, tmp_path, ranks=2) as processes:
        wait_until(lambda: rows(tmp_path / "run"))
        processes[1].send_signal(signal.SIGSTOP)
        assert processes[0].wait(300) != 0
    log = (tmp_path / "rank-0.log").read_text()
    assert "Timeout (0:00:15)" in log
    assert "loop.py" in log


def test_the_best_checkpoint_is_kept_beside_the_last(plain_run, tiny_data, tmp_path, monkeypatch):
    scores = iter([1.1, 1.9, 1.2, 1.3, 1.4])
    monkeypatch.setattr(
        "megatron_ext.evaluation.held_out.HeldOut.measure", lambda *_: {"eval_acceptance_length": next(scores)}
    )
    train(*plain_run, f"data.eval={tiny_data[1]}", "eval.every=1")
    assert saved_steps(tmp_path / "run") == [2, 4, 5]
    exported = load_file(api.export(api.load_config([*plain_run, "checkpoint.path=best"])) / "model.safetensors")
    assert torch.equal(
        exported["fc.weight"], Checkpoint(tmp_path / "run/checkpoints/step-00000002").weights()["draft.fc.weight"]
    )


@pytest.mark.slow
def test_fp16_finds_its_loss_scale_and_resumes_with_it(plain_run, tmp_path):
    settings = [*plain_run, "precision=fp16", "precision.initial_loss_scale=67108864", "train.max_steps=16"]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    train(*settings, "train.exit_after_steps=3")
    train(*settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert 5 < column(tmp_path / "run", "skipped_steps")[-1] < 16


def test_version_1_of_each_stored_format_still_opens(tmp_path):
    stored = ROOT / "tests" / "stored" / "v1"
    folder = shutil.copytree(stored, tmp_path / "v1")
    settings = json.loads((folder / "settings.json").read_text())
    places = [
        f"target.name={folder / 'target'}",
        f"data.train={folder / 'train.jsonl'}",
        f"output_dir={folder / 'run'}",
    ]
    api.export(api.load_config(places))
    assert draft_difference(folder / "run", stored / "run") == 0
    train(*settings["overrides"], *places)
    assert column(folder / "run", "loss") == pytest.approx(settings["losses"], rel=1e-4)
    assert [path.name for path in folder.glob("run/features/*")] == [
        path.name for path in stored.glob("run/features/*")
    ]
    assert train(
        *settings["overrides"], *places, f"output_dir={tmp_path}", f"draft.path={stored / 'run' / 'draft'}"
    ).draft


def test_patience_ends_a_run_across_a_resume_and_the_best_is_exported(plain_run, tiny_data, tmp_path, monkeypatch):
    scores = iter([1.1, 1.0, 1.9, 1.2, 1.8, 2.5])
    monkeypatch.setattr(
        "megatron_ext.evaluation.held_out.HeldOut.measure", lambda *_: {"eval_acceptance_length": next(scores)}
    )
    settings = [*plain_run, f"data.eval={tiny_data[1]}", "eval.every=1", "train.patience=2", "train.epochs=4"]
    assert train(*settings, "train.exit_after_steps=4").draft is None
    for _ in range(2):  # Again, it has nothing to do.
        card = (train(*settings).draft / "README.md").read_text()
        assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5]
        exported = load_file(tmp_path / "run" / "draft" / "model.safetensors")["fc.weight"]
        assert torch.equal(
            exported, Checkpoint(tmp_path / "run/checkpoints/step-00000003").weights()["draft.fc.weight"]
        )
    assert (api.export(api.load_config(settings)) / "README.md").read_text() == card
    assert train(*settings, "train.patience=3", "train.exit_after_steps=6").draft is None
    with pytest.raises(api.UserError, match=r"train\.patience counts evaluations"):
        train(*settings, "data.eval=null")
