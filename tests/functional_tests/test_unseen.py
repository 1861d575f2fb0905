"""A figure is for unseen prompts, and for the target and the draft that it names."""

import json
import shutil

import pytest

from megatron_ext import api
from tests.support.runs import ROOT, evaluate, export, rows, train
from tests.support.targets import conversations, save_target, write_lines

NEW = [{"prompt": "new"}, {"prompt": "newer"}]


def logged_call(messages):
    """Its history is context, and only its last answer was written in this call."""
    return {"request": {"messages": messages[:-1]}, "response": {"choices": [{"message": messages[-1]}]}}


@pytest.fixture
def mixed(tmp_path):
    """Three first turns and two second turns of the training data, and two new prompts, one of them thrice."""
    second_turns = [logged_call(row["messages"]) for row in conversations(4) if len(row["messages"]) == 4]
    prompts = [*conversations(3), *second_turns, *NEW, NEW[0], NEW[0]]
    return f"data.eval={write_lines(tmp_path / 'mixed.jsonl', prompts)}"


def counts(report):
    keys = ("prompts", "seen_left_out", "seen_included", "repeats_left_out", "training_data_known")
    return tuple(report[key] for key in keys)


def test_train_and_evaluate_leave_out_trained_prompts_at_any_turn(evaluated_run, mixed, tmp_path):
    folder, settings = evaluated_run
    shutil.rmtree(folder / "cache")
    elsewhere = [f"eval.draft={folder / 'draft'}", f"output_dir={tmp_path / 'elsewhere'}", "data.train=null"]
    alone = evaluate(*settings, *elsewhere, f"data.eval={write_lines(tmp_path / 'new.jsonl', NEW)}")
    for report in (evaluate(*settings, mixed, *elsewhere), train(*settings, mixed).evaluation):
        assert counts(report) == (2, 5, 0, 2, True)
        assert report["accepted_per_position"] == alone["accepted_per_position"]
    for name in ("draft/README.md", "report.html"):
        assert "Left out 5 prompts that are also in the training data" in (folder / name).read_text()


def test_a_draft_inherits_the_prompts_of_its_start_and_a_comparison_those_of_its_baseline(
    evaluated_run, mixed, tmp_path
):
    folder, settings = evaluated_run
    data = f"data.train={write_lines(tmp_path / 'other.jsonl', [NEW[1] | {'completion': 'red fish'}])}"
    for key in ("draft.path", "eval.baseline"):
        result = train(*settings, mixed, data, f"{key}={folder / 'draft'}", f"output_dir={tmp_path / key}")
        assert counts(result.evaluation) == (1, 6, 0, 2, True)


def test_a_check_of_memorising_is_asked_for_and_labelled(tiny_run, tiny_data, tmp_path, log):
    settings = [*tiny_run, f"data.eval={tiny_data[0]}", "eval.max_prompts=2", "train.max_steps=1", "eval.every=1"]
    with pytest.raises(api.UserError, match=r"All 23 evaluation prompts .* training data.*eval\.seen=true"):
        train(*settings)
    assert not (tmp_path / "run" / "checkpoints").exists()
    assert counts(train(*settings, "eval.seen=true").evaluation) == (2, 0, 2, 0, True)
    assert rows(tmp_path / "run")[-1]["eval_seen_included"] == 2
    for text in (log.text, *((tmp_path / "run" / name).read_text() for name in ("draft/README.md", "report.html"))):
        assert "A check of memorising" in text


def test_unknown_training_data_is_said_to_be(evaluated_run, mixed, tmp_path, log):
    folder, settings = evaluated_run
    copy = shutil.copytree(folder / "draft", tmp_path / "published")
    assert counts(evaluate(*settings, mixed, f"eval.draft={copy}")) == (7, 0, 0, 2, False)
    assert "training data is unknown" in log.text
    tuned = train(*settings, mixed, f"draft.path={copy}", f"output_dir={tmp_path / 'tuned'}")
    assert counts(tuned.evaluation) == (2, 5, 0, 2, False)


def test_the_first_releases_run_is_known_by_its_corpus(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1")
    with pytest.raises(api.UserError, match="also in the training data"):
        evaluate(f"target.name={folder / 'target'}", f"data.eval={folder / 'train.jsonl'}", f"output_dir={folder}/run")


def test_another_targets_figure_never_stands_for_the_runs_own(evaluated_run, tmp_path):
    folder, settings = evaluated_run
    before = {name: (folder / name).read_text() for name in ("eval.json", "draft/README.md")}
    other = evaluate(*settings, f"target.name={save_target(tmp_path / 'other', seed=1)}")
    assert other["target"] == "other"
    export(*settings)
    assert {name: (folder / name).read_text() for name in before} == before
    assert other in [json.loads(path.read_text()) for path in folder.glob("earlier/eval-*.json")]
