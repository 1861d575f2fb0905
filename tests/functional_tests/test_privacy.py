"""What is made to be shared holds no text from the data, no local path and no secret."""

import json
import shutil

import pytest

from tests.support.runs import evaluate, export, recipe
from tests.support.targets import write_lines

SOURCES = ["/home/canary/logs.jsonl", "https://me:canary@example.org/x", "Notes on the canary account", "gsm8k"]
SHARED = ["draft/README.md", "draft/config.json", "eval.json", "report.html"]


@pytest.fixture
def prompts(tmp_path):
    system = {"role": "system", "content": "canary"}
    rows = [
        {"source": source, "messages": [system, {"role": "user", "content": f"canary {index}"}]}
        for index, source in enumerate(SOURCES)
    ]
    return write_lines(tmp_path / "prompts.jsonl", rows)


@pytest.mark.slow
def test_no_shared_file_or_tracker_has_any(evaluated_run, prompts, tiny_target, tmp_path):
    first, settings = evaluated_run
    folder, baseline = tmp_path / "second", shutil.copytree(first / "draft", tmp_path / "canary" / "baseline")
    data = write_lines(tmp_path / "canary" / "chats.jsonl", [{"prompt": "a canary", "completion": "sings, canary"}])
    private = [f"data.train={data}", f"data.eval={prompts}", f"eval.baseline={baseline}", f"draft.path={baseline}"]
    private += ["engine.args=[--hf-token,canary]", "slurm.setup=['export KEY=canary']", "+slurm.options.comment=canary"]
    trackers = ["log.wandb_project=test", "log.tensorboard=true"]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    recipe("train", *settings, *private, *trackers, f"output_dir={folder}", env=offline)
    (sent,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert b"global_batch_size" in sent.read_bytes()
    uploaded = [sent, *filter(lambda path: path.is_file(), sent.parent.glob("files/**/*"))]
    for path in [*(folder / name for name in SHARED), *uploaded, *folder.glob("tensorboard/*")]:
        found = path.read_bytes()
        assert [word for word in ("canary", str(tmp_path), str(tiny_target)) if word.encode() in found] == [], path
    assert not [path for path in folder.glob("checkpoints/*/*") if b"hf-token" in path.read_bytes()]
    assert (folder / "config.yaml").stat().st_mode & 0o077 == 0
    assert set(json.loads((folder / "eval.json").read_text())["by_group"]) == {"group 1", "group 2", "group 4", "gsm8k"}


def test_a_sample_is_given_if_asked_for_and_stays_out_of_the_card(evaluated_run, prompts):
    folder, settings = evaluated_run
    report = evaluate(*settings, f"data.eval={prompts}", "eval.sample=true")
    assert ("canary 0" in report["sample"]["prompt"], set(report["by_group"])) == (True, set(SOURCES))
    card = (export(*settings) / "README.md").read_text()
    assert ("Acceptance length" in card, "canary" in card) == (True, False)
    assert "canary 0" in (folder / "report.html").read_text()


def test_version_1_of_an_evaluation_is_quoted_without_its_text(evaluated_run):
    folder, settings = evaluated_run
    now = json.loads((folder / "eval.json").read_text())
    newer = ("target_digest", "training_data_known", "seen_left_out", "seen_included", "repeats_left_out")
    old = {key: value for key, value in now.items() if key not in newer}
    old |= {"version": 1, "target": "/canary/target", "sample": {"prompt": "canary", "pieces": []}}
    old["by_group"] = {SOURCES[1]: now["by_group"]["even"]}
    shutil.rmtree(folder / ".written-v1")
    (folder / "eval.json").write_text(json.dumps(old))
    export(*settings)
    for text in ((folder / name).read_text() for name in ("draft/README.md", "report.html")):
        assert f"{old['acceptance_length']:.3f}" in text
        assert ("training data is unknown" in text, "canary" in text) == (True, False)
