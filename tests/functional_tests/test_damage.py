"""Damaged and stale files of a run's folder. test_resume.py has the checkpoints'."""

import ctypes
import errno
import json
import multiprocessing
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_ext import api
from megatron_ext.files import clear_abandoned, staging
from megatron_ext.training.checkpoint import Checkpoints
from tests.support.runs import ROOT, column, draft_difference, recipe, rows, train, wait_until
from tests.support.targets import conversations, write_lines


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 16] = bytes(16)
    path.write_bytes(data)


def test_a_zeroed_shard_is_named_and_never_trained_on(tiny_run, tmp_path):
    settings = [*tiny_run, "features.cache=always", "features.shard_tokens=200"]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    shard = shutil.copytree(tmp_path / "unbroken" / "features", tmp_path / "run" / "features")
    shard = next(shard.glob("*/shard-000003*"))
    zero_the_middle(shard)
    with pytest.raises(api.UserError, match=rf"{shard.name} is damaged \(it fails its checksum\)\. Delete it"):
        train(*settings)
    shard.unlink()
    train(*settings)
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") == 0


def test_version_1_shards_are_said_to_be_unchecked(tmp_path, log):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1")
    places = [
        f"target.name={folder / 'target'}",
        f"data.train={folder / 'train.jsonl'}",
        f"output_dir={folder / 'run'}",
    ]
    train(*places, "draft.taps=[1,2,3]", "draft.vocab_size=32", "train.global_batch_size=2", "parallel.device=cpu")
    assert log.text.count("has no checksums") == 1


def test_a_damaged_held_out_answer_is_made_again_and_a_damaged_row_is_named(tiny_run, tiny_data, tmp_path, log):
    settings = [*tiny_run, f"data.eval={tiny_data[1]}", "eval.every=2"]
    train(*settings, "train.exit_after_steps=2")
    answer, metrics = next(tmp_path.glob("run/cache/held-out-*/1.*")), tmp_path / "run" / "metrics.jsonl"
    whole, lines = answer.read_bytes(), metrics.read_bytes().splitlines(keepends=True)
    zero_the_middle(answer)
    for damaged in (b"\0\0\n", b'{"stip": 1}\n'):
        metrics.write_bytes(damaged + lines[1])
        with pytest.raises(api.UserError, match=r"metrics\.jsonl, line 1 is damaged"):
            train(*settings)
    assert f"{answer} is damaged" in log.text
    assert answer.read_bytes() == whole


def test_the_best_checkpoint_is_the_best_by_the_present_settings(tiny_run, tiny_data, tmp_path, monkeypatch):
    scores = iter([3.0, 2.9, 1.5, 1.9, 1.4])
    monkeypatch.setattr(
        "megatron_ext.evaluation.held_out.HeldOut.measure", lambda *_: {"eval_acceptance_length": next(scores)}
    )
    settings = [*tiny_run, f"data.eval={tiny_data[1]}", "eval.every=1", "checkpoint.keep=5"]
    train(*settings, "eval.num_draft_tokens=7", "train.exit_after_steps=2")
    train(*settings, "eval.num_draft_tokens=1")
    assert Checkpoints(tmp_path / "run" / "checkpoints").best().manifest["step"] == 4


def test_a_frozen_head_is_restored_even_if_the_draft_it_came_from_has_changed(tiny_run, tmp_path):
    start = [*tiny_run, f"output_dir={tmp_path / 'start'}"]
    settings = [*tiny_run, f"draft.path={train(*start, 'train.max_steps=1').draft}", "draft.freeze_head=true"]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    train(*settings, "train.exit_after_steps=2")
    train(*start, "train.max_steps=2")
    train(*settings)
    assert column(tmp_path / "run", "loss") == column(tmp_path / "unbroken", "loss")
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") == 0


def test_a_full_disks_error_names_the_file(tmp_path):
    with pytest.raises(OSError, match=r"No space.*wanted\.bin") as raised, staging(tmp_path / "wanted.bin") as staged:
        staged.symlink_to("/dev/full")
        staged.write_bytes(b"x")
    assert raised.value.errno == errno.ENOSPC


def test_a_warm_start_keeps_the_taps_that_it_began_with(tiny_run, tmp_path):
    start = train(*tiny_run, f"output_dir={tmp_path / 'start'}", "train.max_steps=1", "draft.taps=[2,3,4]").draft
    train(*tiny_run, f"draft.path={start}", "train.exit_after_steps=1")
    config = json.loads((start / "config.json").read_text())
    del config["eagle_config"]
    (start / "config.json").write_text(json.dumps(config | {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}))
    tuned = train(*tiny_run, f"draft.path={start}").draft
    assert json.loads((tuned / "config.json").read_text())["eagle_aux_hidden_state_layer_ids"] == [2, 3, 4]


def test_version_2_of_the_features_and_held_out_answers_still_opens(tmp_path, log):
    first, run = ROOT / "tests" / "stored" / "v1", tmp_path / "run"
    shutil.copytree(first.with_name("v2_features"), run)
    stored, data = json.loads((first / "settings.json").read_text()), first / "train.jsonl"
    (tmp_path / "first.jsonl").write_text(data.read_text().splitlines()[0])
    evaluation = [f"data.eval={tmp_path / 'first.jsonl'}", "eval.seen=true", "eval.every=1", "eval.max_new_tokens=4"]
    train(
        *stored["overrides"], *evaluation, f"target.name={first / 'target'}", f"data.train={data}", f"output_dir={run}"
    )
    assert column(run, "loss") == pytest.approx(stored["losses"], rel=1e-4)
    assert (
        log.text.index("Using the cached features") < log.text.index("Resumed") < log.text.index("Loading the layers")
    )


def without_roots_right_to_write_anywhere():
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert libc.capset(header, (ctypes.c_uint32 * 6)()) == 0


def test_a_complete_read_only_cache_is_trained_from(tiny_run, tiny_data, tmp_path):
    settings = [*tiny_run, f"data.cache_dir={tmp_path / 'shared'}", f"features.dir={tmp_path / 'shared' / 'features'}"]
    settings += ["features.cache=always", f"data.eval={tiny_data[1]}", "eval.every=5"]
    train(*settings, f"output_dir={tmp_path / 'first'}")
    for path in [*(tmp_path / "shared").rglob("*"), tmp_path / "shared"]:
        path.chmod(0o555)
    copy = shutil.copy(tiny_data[0], tmp_path)  # No note of its digest can be left.
    output = recipe("train", *settings, f"data.train={copy}", preexec_fn=without_roots_right_to_write_anywhere)
    assert "is read-only" in output
    assert "Using the cached features" in output
    assert draft_difference(tmp_path / "run", tmp_path / "first") == 0


def test_only_what_a_dead_writer_staged_is_cleared(tmp_path):
    def stage_and_die():
        with staging(tmp_path / "killed") as staged:
            staged.touch()
            os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=stage_and_die)
    child.start()
    child.join()
    elsewhere, long_ago, users = (
        tmp_path / name for name in (".a.01234567.partial", ".b.01234567.partial", ".c.partial")
    )
    for path in (elsewhere, long_ago, users):
        path.touch()
        os.utime(path, None if path is elsewhere else (0, 0))
    with staging(tmp_path / "live") as live:
        live.touch()
        assert len(list(tmp_path.iterdir())) == 5
        clear_abandoned(tmp_path)
        assert set(tmp_path.iterdir()) == {live, elsewhere, users}


def test_training_goes_on_while_a_checkpoint_is_written(tiny_run, tmp_path, monkeypatch):
    def slow_save(tensors, path):
        if "step-00000002" in str(path):
            wait_until(lambda: len(rows(tmp_path / "run")) == 3, seconds=60)
            assert not Checkpoints(tmp_path / "run" / "checkpoints").all()
        save_file(tensors, path)

    monkeypatch.setattr("megatron_ext.training.saver.save_file", slow_save)
    train(*tiny_run, "checkpoint.every=2", "checkpoint.keep=9")
    monkeypatch.undo()
    train(*tiny_run, "train.exit_after_steps=2", f"output_dir={tmp_path / 'stopped'}")
    first, second = (Checkpoints(tmp_path / run / "checkpoints").all()[0] for run in ("run", "stopped"))
    torch.testing.assert_close(first.verified().weights(), second.weights(), rtol=0, atol=0)


def test_skipping_most_records_is_an_error(tiny_run, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [*conversations(2), *[{"unknown": 1}] * 3])
    for setting in ([f"data.train={data}"], ["data.train=null", f"generate.prompts={data}"]):
        with pytest.raises(api.UserError, match=r"would skip 3 of 5 records, beginning with .*line 3"):
            train(*tiny_run, *setting, "data.on_bad_record=skip")
