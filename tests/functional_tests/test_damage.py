"""Damaged and stale files of a run's folder. test_resume.py has the checkpoints'."""

import errno
import json
import shutil

import pytest

from megatron_ext import api
from megatron_ext.files import staging
from megatron_ext.training.checkpoint import Checkpoints
from tests.support.runs import ROOT, column, draft_difference, train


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
    whole, rows = answer.read_bytes(), metrics.read_bytes().splitlines(keepends=True)
    zero_the_middle(answer)
    for damaged in (b"\0\0\n", b'{"stip": 1}\n'):
        metrics.write_bytes(damaged + rows[1])
        with pytest.raises(api.UserError, match=r"metrics\.jsonl, line 1 is damaged"):
            train(*settings)
    assert f"{answer} is damaged" in log.text
    assert answer.read_bytes() == whole


def test_the_best_checkpoint_is_the_best_by_the_present_settings(tiny_run, tiny_data, tmp_path, monkeypatch):
    scores = iter([3.0, 2.9, 1.5, 1.9, 1.4])
    monkeypatch.setattr(
        "megatron_ext.stages.held_out.HeldOut.measure", lambda *_: {"eval_acceptance_length": next(scores)}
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
    start = train(*tiny_run, f"output_dir={tmp_path / 'start'}", "train.max_steps=1").draft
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
    evaluation = [f"data.eval={data}", "eval.every=1", "eval.max_new_tokens=4", "eval.max_prompts=1"]
    train(
        *stored["overrides"], *evaluation, f"target.name={first / 'target'}", f"data.train={data}", f"output_dir={run}"
    )
    assert column(run, "loss") == pytest.approx(stored["losses"], rel=1e-4)
    assert (
        log.text.index("Using the cached features") < log.text.index("Resumed") < log.text.index("Loading the layers")
    )
