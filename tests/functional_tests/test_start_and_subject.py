"""The draft that a run starts from is a candidate, and is not the draft that is measured."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.runs import evaluate, export, recipe, train
from tests.support.targets import write_lines
from tests.support.weeks import RUINOUS, SMALL, WELL_TRAINED, calls, predictable_target

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    target = predictable_target(folder / "target")
    first = write_lines(folder / "1.jsonl", calls(target, 1))
    second = write_lines(folder / "2.jsonl", [*calls(target, 2, 30), *calls(target, 3, 30, letters="XYZ!?")])
    settings = [*SMALL, f"target.name={target}"]
    draft = train(
        *settings, f"data.train={first}", "draft.vocab_size=6", WELL_TRAINED, f"output_dir={folder / 'run'}"
    ).draft
    return draft, [*settings, f"data.train={second}", f"draft.path={draft}"]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("more", [[], ["train.minutes=30"]])
def test_a_run_that_ruins_its_start_exports_the_start(old, tmp_path, log, more):
    start, settings = old
    result = train(*settings, f"output_dir={tmp_path}", *RUINOUS, *more)
    assert (weights(result.draft), "Training made the draft worse" in log.text) == (weights(start), True)
    assert result.evaluation == json.loads((tmp_path / "eval.json").read_text())
    assert "did not improve" in (result.draft / "README.md").read_text()
    log.clear()
    assert weights(export(f"output_dir={tmp_path}")) != weights(start)
    assert ("Serve it with" in log.text, "is not recommended" in log.text) == (False, True)


def test_the_start_is_the_baseline_and_another_drafts_figures_replace_nothing(old, tmp_path):
    start, settings = old
    settings = [*settings, f"output_dir={tmp_path}"]
    own = train(*settings).evaluation
    assert own["baseline"]["verdict"] == "better"
    assert evaluate(*settings) == own
    other = evaluate(*settings, f"eval.draft={start}")
    assert other["acceptance_length"] == own["baseline"]["acceptance_length"]
    assert json.loads((tmp_path / "others" / other["draft_digest"] / "eval.json").read_text()) == other
    assert json.loads((tmp_path / "eval.json").read_text()) == own


def test_a_chain_times_one_engine(old, tmp_path):
    chain = ["recipe=[train,measure_speedup]", "engine.python=python", "engine.tensor_parallel=2", "slurm.nodes=4"]
    scripts = recipe("submit", *old[1], f"output_dir={tmp_path}", *chain, "dry_run=true").split("#!/bin/bash")[1:]
    for script, (nodes, tasks) in zip(scripts, [(4, 8), (1, 2)], strict=True):
        assert f'--nodes="{nodes}"\n#SBATCH --ntasks-per-node="{tasks}"' in script


@pytest.mark.parametrize("size", [None, 6, 60])
def test_the_vocabulary_is_chosen_again_only_if_its_size_is_given(old, tmp_path, size):
    start, settings = old
    settings = [*settings, f"output_dir={tmp_path}", "data.held_out=0"]
    train(*settings, *[f"draft.vocab_size={size}"] * bool(size), "train.exit_after_steps=1")
    before, after = (load_file(draft / "model.safetensors") for draft in (start, train(*settings).draft))
    assert (int(after["t2d"].sum()), after["t2d"].equal(before["t2d"])) == (size or 6, size is None)
    assert f"vocab_size: {size or 6}\n" in (tmp_path / "config.yaml").read_text()
    head = load_file(start.parents[1] / "target" / "model.safetensors")["lm_head.weight"]
    torch.testing.assert_close(after["lm_head.weight"], head[after["t2d"]])  # It is frozen.


def test_logged_answers_and_prompts_mix_in_one_corpus(old, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word} for word in "abcde"])
    settings = [*old[1], f"generate.prompts={prompts}", "data.held_out=0", f"output_dir={tmp_path / 'run'}"]
    train(*settings, "train.exit_after_steps=1")
    card = (train(*settings).draft / "README.md").read_text()
    assert "2.jsonl, conversations.jsonl (65 conversations" in card
