"""We replace only what we wrote, and only if it is unchanged since. test_export_stage.py has the hub's cases."""

import shutil

import pytest

from megatron_ext import api
from megatron_ext.run.folder import RunFolder
from tests.support.runs import contents, draft_difference, evaluate, export, train

EXPORTED = ["draft/README.md", "draft/config.json", "draft/model.safetensors", "eval.json", "report.html"]


def assert_refused(folder, cause, command, *settings):
    before = contents(folder)
    with pytest.raises(api.UserError, match=cause):
        command(*settings)
    assert contents(folder) == before


@pytest.mark.parametrize("name", [*EXPORTED, "config.yaml"])
def test_an_edited_file_is_never_replaced(evaluated_run, name):
    folder, settings = evaluated_run
    with (folder / name).open("ab") as file:
        file.write(b"\n")
    for command in [train, export] if name in EXPORTED else [train]:
        assert_refused(folder, f"{name} has been changed since it was written", command, *settings)


@pytest.mark.parametrize("name", [*EXPORTED, "config.yaml", "versions.json", "metrics.jsonl"])
def test_a_users_file_is_refused_before_any_work(tiny_run, tmp_path, name):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text("mine")
    assert_refused(tmp_path / "run", f"{name} was not written by this run", train, *tiny_run)


def test_an_input_is_never_an_output(evaluated_run, tiny_data, tmp_path):
    folder, settings = evaluated_run
    shutil.rmtree(folder / "checkpoints")
    (tmp_path / "link").symlink_to(folder / "draft")
    for start in (folder / "draft", tmp_path / "link"):
        assert_refused(folder, "is read as draft.path", train, *settings, f"draft.path={start}")
    (own := tmp_path / "own").mkdir()
    prompts = shutil.copy(tiny_data[1], own / "eval.json")
    elsewhere = [*settings, f"draft.path={folder / 'draft'}", f"output_dir={own}"]
    assert_refused(own, "is read as data.eval", evaluate, *elsewhere, f"data.eval={prompts}")
    assert_refused(own, "is the folder that data.train reads", train, *elsewhere, f"data.train={own}")


def test_a_users_files_beside_ours_stay_and_a_link_stays_a_link(evaluated_run, tmp_path):
    folder, settings = evaluated_run
    served = (folder / "draft").rename(tmp_path / "served")
    (folder / "draft").symlink_to(served)
    before = (served / "model.safetensors").read_bytes()
    notes = [served / "LICENSE", folder / "checkpoints" / "step-00000002" / "notes.txt"]
    for path in notes:
        path.write_text("mine")
    train(*settings, "train.max_steps=3", "checkpoint.keep=1")
    export(*settings)
    assert (folder / "draft").is_symlink()
    assert (served / "model.safetensors").read_bytes() != before
    assert [path.read_text() for path in notes] == ["mine", "mine"]
    (served / "model-00001.safetensors").touch()
    assert_refused(served, "An engine would load", export, *settings)


def test_a_folder_from_before_the_receipts_keeps_what_cannot_be_checked(evaluated_run, _evaluated_run):
    folder, settings = evaluated_run
    shutil.rmtree(folder / ".written-v1")
    (folder / "draft" / "README.md").write_text("edited long ago")
    export(*settings)
    assert [path.read_text() for path in folder.glob("earlier/README-*")] == ["edited long ago"]
    assert draft_difference(folder, _evaluated_run[0]) == 0


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    folder = RunFolder(tmp_path)
    folder.claim(["eval.json"])
    (tmp_path / "eval.json").write_text("mine")
    for text in ("first", "second"):
        folder.write("eval.json", text)
    assert [path.read_text() for path in (tmp_path / "eval.json", *folder.earlier.iterdir())] == ["second", "mine"]
