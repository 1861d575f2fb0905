"""`refresh` on traffic as it really comes, with failures, purges and homes that earlier releases wrote."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from megatron_ext import api
from tests.support.runs import ROOT, contents
from tests.support.weeks import Site, answered, calls, predictable_target

pytestmark = pytest.mark.slow

STORED = ROOT / "tests" / "stored"
ONE_STEP = "train.max_steps=1"


def stored_site(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "site", symlinks=True)
    return Site(folder, STORED / "v1_refresh" / "target")


@pytest.fixture
def site(tmp_path):
    """It serves version 1."""
    return stored_site("v1_refresh", tmp_path)


def history(site):
    return json.loads((site.home / "refresh.json").read_text())["history"]


def files_with(text, folder):
    return [name for name, data in contents(folder).items() if text.encode() in data]


def new_calls(outcome):
    return sum(outcome["calls"][f"new_{kind}"] for kind in ("answers", "prompts", "held_out"))


def said(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def few_shot(site, week, count, *later, shot=("4+2", "6")):
    return answered(site.target, [said(*shot, f"week {week} sum {number}", *later) for number in range(count)])


def questions(site, pattern):
    """Gives the first question after the example, for each kept call that has one."""
    rows = (json.loads(line)["messages"] for line in site.kept_text(pattern).splitlines())
    return {messages[2]["content"] for messages in rows if len(messages) > 2}


@pytest.mark.parametrize("shot", [("4+2", "6"), ("2+2", "4")], ids=["high hash", "low hash"])
def test_traffic_that_opens_alike_is_trained_on_and_judged(site, shot):
    site.log(2, [*few_shot(site, 2, 90, shot=shot), *calls(site.target, 2, 10)])
    outcome = site.refresh()
    assert (outcome["outcome"], new_calls(outcome)) == ("promoted", 100)
    assert 17 <= len(questions(site, "new_held_out")) <= 37
    assert outcome["new"]["conversations"] == outcome["calls"]["new_held_out"]
    assert "estimated" in (site.home / "current" / "README.md").read_text().partition("\n## ")[0]


def test_no_conversation_changes_sides_when_its_opening_becomes_common_or_more_are_held_out(site):
    site.log(2, [*few_shot(site, 2, 8), *few_shot(site, 3, 8, shot=("2+2", "4")), *calls(site.target, 2, 30)])
    site.refresh(ONE_STEP)
    trained, held_out = questions(site, "*_answers"), questions(site, "*_held_out")
    assert (len(trained), len(held_out)) == (8, 8)
    shutil.rmtree(site.home / "text")
    later = [*few_shot(site, 2, 30, "...", "go on"), *few_shot(site, 3, 30, "...", "go on", shot=("2+2", "4"))]
    site.log(3, later)
    site.refresh(ONE_STEP, "data.held_out=0.5")
    assert (trained <= questions(site, "new_answers"), held_out <= questions(site, "new_held_out")) == (True, True)
    assert 20 <= len(questions(site, "new_held_out")) <= 40


@pytest.mark.parametrize("is_purged", [False, True])
def test_what_an_earlier_release_trained_on_is_never_held_out(tmp_path, is_purged):
    site = stored_site("v1_refresh_few_shot", tmp_path)
    trained = questions(site, "old_answers")
    if is_purged:
        shutil.rmtree(site.home / "text")
    site.log(3, [*few_shot(site, 1, 24, "...", "go on"), *few_shot(site, 3, 40)])
    outcome = site.refresh()
    assert (len(trained), trained <= questions(site, "new_answers")) == (24, True)
    assert (outcome["served_before"], new_calls(outcome), outcome["new"]["requests"] >= 5) == (1, 64, True)
    assert outcome["calls"]["old_answers"] == (0 if is_purged else 41)


def test_this_releases_home_goes_on(tmp_path):
    """It has left out week 3, which is under another name, and its text was purged."""
    site = stored_site("v2_refresh", tmp_path)
    assert site.refresh()["outcome"] == "nothing new"
    site.log(4, few_shot(site, 2, 20, "...", "go on"))
    outcome = site.refresh(ONE_STEP, "data.model=[served,renamed]", "data.held_out=0.5")
    assert (outcome["served_before"], new_calls(outcome), "week 3" in site.kept_text()) == (1, 23, True)
    assert len(questions(site, "new_held_out")) == history(site)[0]["calls"]["new_held_out"]


def test_the_gate_waits_if_a_large_part_of_the_traffic_has_nothing_held_out(tmp_path):
    site = stored_site("v1_refresh_few_shot", tmp_path)
    site.log(3, [*few_shot(site, 1, 24, "...", "go on"), *calls(site.target, 3, 30)])
    outcome = site.refresh()
    assert (outcome["calls"]["new_held_out"] >= 5, outcome["new"]) == (True, None)
    assert "a part with 44% of their requests has no conversation that is held out" in outcome["cause"]


@pytest.mark.parametrize("kind", ["garbage", "another name", "another model"])
def test_waiting_calls_outlast_a_bad_log(site, kind, tmp_path):
    site.log(2, count=6)
    assert "too few" in site.refresh()["cause"]
    site.log(2).unlink()
    if kind == "garbage":
        (site.logs / "week-3.jsonl").write_text('{"request": week 3\n' * 40)
    else:
        other = predictable_target(tmp_path / "other", seed=1)
        site.log(3, calls(other, 3, model="other" if kind == "another name" else "served"))
    assert ("corrupt" if kind == "garbage" else "foreign") in site.refresh()["cause"]
    site.log(4)
    assert (new_calls(site.refresh(ONE_STEP)), "week 3" in site.kept_text()) == (66, False)


def test_a_foreign_log_costs_only_its_own_calls_and_is_read_again_as_prompts(site, tmp_path, log):
    site.log(2)
    site.log(3, calls(predictable_target(tmp_path / "other", seed=1), 3, 30))
    outcome = site.refresh()
    assert (outcome["outcome"], new_calls(outcome), outcome["calls"]["foreign"]) == ("promoted", 60, 30)
    assert ("week-3.jsonl as foreign" in log.text, "week 3" in site.kept_text()) == (True, False)
    assert site.refresh()["outcome"] == "nothing new"
    outcome = site.refresh("data.train=null", f"generate.prompts={site.logs}", ONE_STEP)
    assert (new_calls(outcome), outcome["calls"]["new_answers"]) == (30, 0)


def test_calls_under_a_new_name_are_read_once_it_is_given(site):
    site.log(2, [*calls(site.target, 2), *calls(site.target, 3, model="renamed")])
    outcome = site.refresh()
    assert (outcome["outcome"], new_calls(outcome), outcome["calls"]["other_models"]) == ("promoted", 60, 60)
    assert new_calls(site.refresh(ONE_STEP, "data.model=renamed")) == 60
    assert "week 2" not in site.kept_text("new_*")


def test_a_broken_records_text_is_in_no_file_of_the_home(site, log):
    site.log(2, [{"prompt": "what?", "image": "/srv/patients/private-scan.png"}])
    assert "week-2.jsonl, line 1" in site.refresh()["cause"]
    site.log(3, [{"messages": [{"role": "private-role", "content": "hi"}]}])
    with pytest.raises(api.UserError, match="private-role"):
        site.refresh("data.on_bad_record=stop")
    assert [one["outcome"] for one in history(site)] == ["promoted", "kept", "failed"]
    assert "It failed" in (site.home / "refresh.html").read_text()
    assert ("private-scan" in log.text, files_with("private-", site.home)) == (True, [])


def test_text_that_an_earlier_release_put_in_the_history_is_taken_out(tmp_path):
    site = stored_site("v1_refresh_few_shot", tmp_path)
    assert len(files_with("private-scan", site.home)) == 2
    with pytest.raises(api.UserError, match="no version before 1"):
        site.roll_back()
    assert files_with("private-scan", site.home) == []
    assert history(site)[1]["cause"] == "the new logs are corrupt: 1 of 1 records are broken"


@pytest.mark.parametrize("is_all", [True, False])
def test_purged_calls_that_were_waiting_do_not_come_back(site, is_all):
    rows = calls(site.target, 2, 6)
    site.log(2, rows)
    assert "too few" in site.refresh()["cause"]
    private = rows[0]["request"]["messages"][0]["content"]
    for path in site.home.glob("text/*/*.jsonl"):
        path.write_text("".join(line for line in path.read_text().splitlines(True) if private not in line))
    if is_all:
        shutil.rmtree(site.home / "text")
    site.log(3, count=2)
    for mended in ([], ["+data.fields.source=team"]):  # Otherwise that would have the logs read again.
        site.refresh(*mended)
        assert files_with(private, site.home) == []
    assert "week 3" in site.kept_text()


def test_the_answers_of_a_refresh_that_had_no_time_to_train_are_kept(site):
    site.log(2, [{"messages": row["request"]["messages"]} for row in calls(site.target, 2, 30)])
    with pytest.raises(api.UserError, match="leaves no time to train"):
        site.refresh("train.minutes=0.0001")
    answers = site.kept_text("run/conversations").splitlines()
    outcome = site.refresh(ONE_STEP)
    assert (new_calls(outcome), outcome["new"] is None) == (30, False)
    assert outcome["calls"]["new_answers"] == len(answers) > 0
    assert [one["outcome"] for one in history(site)][:2] == ["promoted", "failed"]


def test_a_failure_before_any_log_is_read_is_in_the_history(site):
    site.log(2)
    with pytest.raises(api.UserError):
        site.refresh(f"target.name={site.logs}")
    shutil.rmtree(site.logs)
    with pytest.raises(api.UserError):
        site.refresh()
    assert [(one["outcome"], one["served"]) for one in history(site)[1:]] == [("failed", 1)] * 2


def test_a_week_whose_log_cannot_be_read_fails_and_is_read_next_time(site, monkeypatch):
    log, opened = site.log(2, count=2), Path.open

    def refusing(path, *rest, **more):
        if path == log:
            raise PermissionError(errno.EACCES, "Permission denied")
        return opened(path, *rest, **more)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refusing)
        with pytest.raises(api.UserError, match=r"Could not read .*week-2.jsonl \(Permission denied\)"):
            site.refresh()
    assert new_calls(site.refresh()) == 2
    assert [one["outcome"] for one in history(site)] == ["promoted", "failed", "kept"]


def test_a_kept_call_that_a_logger_had_blanked_is_left_out(site, log):
    with (site.home / "text" / "0001" / "new_answers.jsonl").open("a") as kept:
        kept.write(json.dumps({"messages": said("redacted-by-litellm", "redacted-by-litellm")}) + "\n")
    site.log(2, count=2)
    assert (site.refresh()["calls"]["old_answers"], "redacted" in site.kept_text()) == (22, False)
    assert "Left out 1 calls" in log.text


def test_a_rollback_stops_at_a_change_of_target(site, tmp_path, log):
    site.target = predictable_target(tmp_path / "successor", seed=1, num_hidden_layers=2)
    site.log(2, model="successor")
    assert site.refresh("optimizer.lr=1e-12", "optimizer.head_lr=1e-12", ONE_STEP)["outcome"] == "kept"
    assert "Version 1 was made for an earlier target" in log.text
    assert not (site.home / "current").is_symlink()
    outcome = site.refresh("train.max_steps=40")
    assert (outcome["served_before"], outcome["served"], (site.home / "withdrawn").is_symlink()) == (1, 2, False)
    served = site.weights
    with pytest.raises(api.UserError, match="Version 1 was made for an earlier target"):
        site.roll_back()
    assert site.weights == served


def test_current_comes_back_with_its_own_target(site, tmp_path):
    first, served, hopeless = site.target, site.weights, ["optimizer.lr=1e-12", "optimizer.head_lr=1e-12", ONE_STEP]
    site.target = predictable_target(tmp_path / "successor", seed=1, num_hidden_layers=2)
    site.log(2, model="successor")
    assert site.refresh(*hopeless)["outcome"] == "kept"
    assert not (site.home / "current").exists()
    site.target = first
    site.log(3)
    assert site.refresh(*hopeless)["outcome"] == "kept"
    assert site.weights == served


def test_only_the_draft_that_a_home_began_from_can_be_named_again(site, tmp_path):
    fresh, start = Site(tmp_path / "fresh", site.target), site.home / "versions" / "0001" / "draft"
    fresh.log(2, count=1)
    assert fresh.refresh(f"draft.path={start}")["served"] == 1
    shutil.copytree(start, tmp_path / "another" / "draft")
    assert fresh.refresh(f"draft.path={start}/")["outcome"] == "nothing new"
    for begun in (fresh, site):
        with pytest.raises(api.UserError, match="can only begin a home"):
            begun.refresh(f"draft.path={tmp_path / 'another' / 'draft'}")
