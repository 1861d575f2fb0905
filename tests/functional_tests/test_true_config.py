"""A run does what its config says, or refuses."""

import json
import shutil

import pytest
import yaml

from megatron_ext import api
from megatron_ext.files import DamagedFile, read_sealed
from megatron_ext.methods import DEFAULTS
from tests.support.runs import ROOT, contents, draft_difference, train
from tests.support.targets import write_lines


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("optimizer.lr=0.5", "no effect: optimizer.lr was 0.01 and is now 0.5"),
        ("draft.loss=lk_alpha", "no effect: draft.loss was cross_entropy"),
        ("train.max_steps=1", "no effect: train.max_steps was 2"),
        ("target.dtype=float16", "no effect: target.dtype was"),
        ("draft.attention_init=random", "another run: draft.attention_init was copying"),
        ("draft.head_init=random", "another run: draft.head_init was target"),
    ],
)
def test_a_finished_run_refuses_other_settings(evaluated_run, change, cause):
    folder, settings = evaluated_run
    before = contents(folder)
    with pytest.raises(api.UserError, match=cause):
        train(*settings, change)
    assert contents(folder).items() >= before.items()


def test_config_yaml_gives_what_the_earlier_steps_had(evaluated_run):
    folder, settings = evaluated_run
    train(*settings, "train.max_steps=4", "optimizer.lr=0.005", "train.exit_after_steps=3")
    train(*settings, "train.max_steps=4", "optimizer.lr=0.005")
    text = (folder / "config.yaml").read_text()
    assert text.startswith("# Up to step 2, optimizer.lr was 0.01.\n# Up to step 2, train.max_steps was 2.\noutput_dir")
    assert yaml.safe_load(text)["optimizer"]["lr"] == 0.005


def test_the_draft_to_start_from_may_move_but_not_change(evaluated_run, tmp_path):
    first, settings = evaluated_run
    moved = shutil.copytree(first / "draft", tmp_path / "moved")
    tuning = [*settings, "data.eval=null", f"output_dir={tmp_path / 'tuned'}"]
    train(*tuning, f"draft.path={moved}", "train.exit_after_steps=1")
    other = train(*settings, "data.eval=null", "train.max_steps=3").draft
    for start in (other, "null"):
        with pytest.raises(api.UserError, match=r"another run: draft\.path was \S*moved"):
            train(*tuning, f"draft.path={start}")
    assert train(*tuning, f"draft.path={moved.rename(tmp_path / 'moved again')}").draft


def test_prompts_in_place_of_the_data_are_refused_before_any_is_answered(evaluated_run, tiny_data):
    folder, settings = evaluated_run
    with pytest.raises(api.UserError, match=r"it trained on train\.jsonl.*new output_dir"):
        train(*settings, "data.train=null", f"generate.prompts={tiny_data[0]}")
    assert not list(folder.glob("conversations*"))


def test_a_run_goes_on_without_its_generated_file_unless_it_would_generate_another(tiny_run, tiny_data, tmp_path):
    settings = [*tiny_run, "data.train=null", f"generate.prompts={tiny_data[1]}", "generate.max_new_tokens=6"]
    train(*settings, "train.max_steps=2", "train.exit_after_steps=1")
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    (tmp_path / "run" / "conversations.jsonl").unlink()
    with pytest.raises(api.UserError, match="not on the answers that these prompts and settings give"):
        train(*settings, "train.max_steps=2", "generate.max_new_tokens=7")
    for folder in ("run", "whole"):
        train(*settings, "train.max_steps=2", f"output_dir={tmp_path / folder}")
    assert draft_difference(tmp_path / "run", tmp_path / "whole") == 0


def test_a_run_that_learnt_nothing_exports_nothing(tiny_run, tmp_path):
    data = write_lines(tmp_path / "short.jsonl", [{"input_ids": [1, 2, n], "loss_mask": [0, 0, 1]} for n in range(8)])
    with pytest.raises(api.UserError, match=r"2 had a gradient of zero, so its draft is untrained.*longer answers"):
        train(*tiny_run, f"data.train={data}", "draft=dflash", "draft.layers=1", "draft.taps=[1,2,3]")
    assert not (tmp_path / "run" / "draft").exists()


def test_only_a_version_from_before_checksums_may_lack_one(tmp_path):
    stored = json.loads((ROOT / "tests/stored/v3_generating/conversations.jsonl.parts/settings.json").read_text())
    del stored["checksum"]
    (path := tmp_path / "settings.json").write_text(json.dumps(stored))
    assert read_sealed(path, sealed_since=4) == stored
    with pytest.raises(DamagedFile, match="fails its checksum"):
        read_sealed(path, sealed_since=3)


def test_an_open_setting_keeps_its_stored_value_and_names_its_source(tiny_run, tmp_path, monkeypatch):
    settings = [*tiny_run, "draft.method=dspark", "draft.layers=1", "draft.taps=[1,2,3]", "train.max_steps=2"]
    settings.append("draft.fc_norm=true")  # DSpark has no such norm, so config.yaml must not claim one.
    train(*settings, "train.exit_after_steps=1")
    assert "# draft.loss is from the default for dspark." in (tmp_path / "run" / "config.yaml").read_text()
    monkeypatch.setitem(DEFAULTS, "dspark", {"draft.loss": "lk_alpha"})
    train(*settings)
    text = (tmp_path / "run" / "config.yaml").read_text()
    draft = yaml.safe_load(text)["draft"]
    assert (draft["loss"], draft["freeze_head"], draft["intermediate_size"]) == ("dspark", True, 48)
    assert draft["fc_norm"] is False
    assert "# draft.loss is from the run's checkpoint." in text
    assert "Up to step" not in text
