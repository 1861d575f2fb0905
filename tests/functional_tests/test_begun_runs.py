"""Runs that began under version 1 of the tokens' format, whose data now reads otherwise.

`tests/stored/v1_begun` has one that stopped after a step, with a message of weight 0 and a test split that were then
trained on, and a half-done generation with a prompt whose context was then dropped.
"""

import json
import shutil
from pathlib import Path

import pytest

from megatron_ext import api
from megatron_ext.data.corpus.stored import Corpus
from tests.support.memorised import generated_rows, trained_answers
from tests.support.runs import ROOT, column, train

STORED = ROOT / "tests" / "stored"
SETTINGS = json.loads((STORED / "v1_begun" / "settings.json").read_text())
TRAINING = [*SETTINGS["overrides"], "output_dir=run", "data.workers=1"]
GENERATING = [
    "target.name=target",
    "generate.prompts=prompts.jsonl",
    "generate.max_new_tokens=4",
    "output_dir=generating",
]


@pytest.fixture(autouse=True)
def begun(tmp_path, monkeypatch):
    shutil.copytree(STORED / "v1_begun", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "v1" / "target", tmp_path / "target")
    monkeypatch.chdir(tmp_path)


def replace_in(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_it_resumes_on_its_stored_tokens_with_a_warning(log):
    train(*TRAINING)
    assert column("run", "loss") == pytest.approx(SETTINGS["losses"], rel=1e-4)
    assert "keeps the tokens that it began with" in log.text
    assert [len(trained_answers(*TRAINING, f"output_dir={run}")[0]) for run in ("run", "new")] == [4, 2]


def test_a_change_of_its_data_is_still_refused():
    replace_in("data/train.jsonl", "blue", "red")
    with pytest.raises(api.UserError, match="is from another run"):
        train(*TRAINING)


def test_without_its_tokens_it_is_told_why_and_goes_on_from_its_draft():
    shutil.rmtree("run/cache")
    way_on = "stored tokens are gone.*`megatron-eagle export output_dir=run`.*draft.path=run/draft and a new output_dir"
    with pytest.raises(api.UserError, match=way_on):
        train(*TRAINING)
    api.export(api.load_config(["output_dir=run"]))
    assert train(*TRAINING, "draft.path=run/draft", "output_dir=next").draft


def test_its_tokens_are_not_trained_on_once_damaged(log):
    (tokens,) = Path("run").glob("cache/corpus-*/tokens.bin")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    with pytest.raises(api.UserError, match="stored tokens are gone"):
        train(*TRAINING)
    assert f"{tokens.parent} is damaged" in log.text


def test_a_half_done_generation_goes_on(log):
    (part,) = Path("generating").glob("*.parts/*.jsonl")
    before = list(map(json.loads, part.read_bytes().splitlines()))
    *old, new = generated_rows(*GENERATING)
    assert (old, len(new["messages"][1]["token_ids"])) == (before, 4)
    assert "The answers so far have no token ids" in log.text
    assert generated_rows(*GENERATING) == [*old, new]
    assert len(trained_answers(*GENERATING)[0]) == 4


def test_version_2s_answers_are_kept_and_a_new_run_tokenises_them_again(tmp_path):
    stored = STORED / "v2_tokens"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    settings = [*GENERATING, "output_dir=generated", "data.chat_template=dated.jinja"]
    generated_rows(*settings)
    answers, manifest = trained_answers(*settings)
    (old,) = map(Corpus, stored.glob("generated/cache/corpus-*"))
    assert (len(answers), manifest.version, old.manifest.version) == (4, 5, 2)
    assert manifest.fingerprint == old.manifest.fingerprint
    for path in filter(Path.is_file, stored.rglob("*")):
        assert path.name == "settings.json" or path.read_bytes() == path.relative_to(stored).read_bytes()


def test_version_3_goes_on_from_its_prompts_and_answers_as_they_are_stored(tmp_path, monkeypatch):
    shutil.copytree(STORED / "v3_generating", "third")
    (part,) = Path("third").glob("*.parts/*.answers")
    before = [json.loads(line[9:]) for line in part.read_bytes().splitlines()]
    monkeypatch.delattr("megatron_ext.run.prompts._read_prompts")
    found = generated_rows(*GENERATING, "output_dir=third")
    assert (len(before), len(found)) == (2, 4)
    assert all(row in found for row in before)


def test_a_half_done_generation_refuses_other_prompts_or_settings():
    with pytest.raises(api.UserError, match=r"generate\.max_new_tokens was 4"):
        generated_rows(*GENERATING, "generate.max_new_tokens=5")
    replace_in("prompts.jsonl", "three", "three more")
    with pytest.raises(api.UserError, match=r"prompt 3\b.*generate\.output"):
        generated_rows(*GENERATING)


def test_version_2_of_a_checkpoint_and_of_its_measurements_opens(tmp_path):
    run = shutil.copytree(STORED / "v2_run", tmp_path / "second")
    stored, data = json.loads((STORED / "v1" / "settings.json").read_text()), STORED / "v1" / "train.jsonl"
    settings = [*stored["overrides"], "target.name=target", f"data.train={data}", "output_dir=second"]
    with pytest.raises(api.UserError, match="also in the training data"):
        api.evaluate(api.load_config([*settings, f"data.eval={data}"]))
    assert "Acceptance length" in (api.export(api.load_config(settings)) / "README.md").read_text()
    assert not (run / "earlier").exists()  # Its receipts showed every replaced file to be ours.
    train(*settings)
    assert column(run, "loss") == pytest.approx(stored["losses"], rel=1e-4)


def test_a_run_on_misread_logs_resumes_and_a_new_run_never_takes_its_tokens(tmp_path, log):
    """Version 4 trained on Langfuse's JSON as text, and on a redacted answer."""
    shutil.rmtree("run")
    shutil.copytree(STORED / "v4_misread", tmp_path, dirs_exist_ok=True)
    begun = json.loads(Path("settings.json").read_text())
    train(*begun["overrides"])
    assert column("run", "loss") == pytest.approx(begun["losses"], rel=1e-4)
    assert "keeps the tokens that it began with" in log.text
    new = [*begun["overrides"], "output_dir=new", "data.cache_dir=run/cache"]
    with pytest.raises(api.UserError, match="line 3: LiteLLM redacted"):
        api.prepare_data(api.load_config(new))
    replace_in("log.jsonl", "redacted-by-litellm", "salt")
    assert [text for _, text in trained_answers(*new)[0]] == [
        f"{text}<|im_end|>" for text in ("two fish", "blue fish", "salt")
    ]
