"""`refresh`, as a user runs it week after week."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from megatron_ext import api
from megatron_ext.data.corpus.split import Split, beginnings_of
from megatron_ext.locks import locked
from tests.support.ranks import ENVIRONMENT, on_ranks
from tests.support.runs import ROOT, command, contents, evaluate, recipe, started
from tests.support.targets import CHATML
from tests.support.vision import conversation
from tests.support.weeks import RUINOUS, WELL_TRAINED, Site, calls, predictable_target

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _after_one_week(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"), predictable_target(tmp_path_factory.mktemp("target")))
    site.log(1)
    return site, site.refresh("train.max_steps=10")


@pytest.fixture
def site(_after_one_week, tmp_path):
    """It serves version 1. Its home and its logs have been moved since."""
    first, _ = _after_one_week
    shutil.copytree(first.home.parent, tmp_path / "site", symlinks=True)
    return Site(tmp_path / "site", first.target)


def status_of(site, tmp_path, *more):
    with started("refresh", [*site.settings, *more], tmp_path) as (process,):
        return process.wait(600), (tmp_path / "rank-0.log").read_text()


def test_weeks_of_one_command(site, _after_one_week, tmp_path):
    first = _after_one_week[1]
    assert (first["outcome"], first["served"], first["old"], first["new"]["served"]) == ("promoted", 1, None, 1)
    version_1 = contents(site.home / "versions" / "0001")
    site.log(1).unlink()
    site.log(2)
    status, said = status_of(site, tmp_path)
    assert (status, "Promoted version 2" in said, f"{site.home}/current" in said) == (0, True, True), said
    assert contents(site.home / "versions" / "0001") == version_1
    site.log(3)
    third = site.refresh()
    assert (third["outcome"], third["served_before"], third["served"]) == ("promoted", 2, 3)
    assert third["new"]["difference_interval"][0] > 0
    assert third["new"]["requests"] == third["calls"]["new_held_out"]
    assert third["calls"]["new_answers"] + third["calls"]["new_held_out"] == 60
    assert ("week 1" in site.kept_text("old_answers"), "week 1" in site.kept_text("old_held_out")) == (True, True)
    assert len(site.kept_text("old_*").splitlines()) < 70
    assert sorted(path.name for path in site.home.glob("*/0*")) == ["0002", "0003", "0003"]
    assert not list(site.home.glob("text/*/run"))

    card, page = ((site.home / name).read_text() for name in ("current/README.md", "refresh.html"))
    assert all(part in card for part in ("version 3", "from version 2", "from version 1", "from nothing", "n-gram"))
    assert not [word for word in ("week", str(tmp_path)) if word in card]
    assert all(f"{third[age][key]:.3f}" in page for age in ("new", "old") for key in ("candidate", "served", "ngram"))


def test_the_gates_figures_are_those_of_evaluate(site, tmp_path):
    site.log(2)
    outcome = site.refresh("train.minutes=30")
    (held_out,) = site.home.glob("text/*/new_held_out.jsonl")
    baseline = f"eval.baseline={site.home}/versions/0001/draft"
    found = evaluate(*site.settings, f"data.eval={held_out}", baseline, "draft.path=long/gone")
    assert found["seen_left_out"] == 0
    assert found["acceptance_length"] == pytest.approx(outcome["new"]["candidate"])
    assert found["baseline"]["acceptance_length"] == pytest.approx(outcome["new"]["served"])


def test_with_nothing_new_it_ends_before_torch_is_imported(site):
    log = site.logs / "week-1.jsonl"
    (site.logs / "week-1.jsonl.1.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.write_text("")
    before = contents(site.home / "versions") | contents(site.home / "text")
    variables = ENVIRONMENT | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command("refresh", *site.settings), env=variables, capture_output=True, text=True)
    assert (done.returncode, "nothing new" in done.stderr, " torch\n" in done.stderr) == (0, True, False)
    assert contents(site.home / "versions") | contents(site.home / "text") == before


def test_a_second_refresh_is_refused(site):
    site.log(2)
    with locked(site.home / ".lock"):
        for name in ("refresh", "rollback"):
            assert "Another run is live" in recipe(name, *site.settings, succeeds=False)


def test_a_ruinous_rate_is_not_promoted_and_a_mended_one_is_tried_on_the_same_logs(site, tmp_path):
    site.log(2)
    site.refresh(WELL_TRAINED)
    served = site.weights
    site.log(3)
    status, said = status_of(site, tmp_path, *RUINOUS)
    assert (status, "Kept version 2, as training made the draft worse" in said, site.weights) == (3, True, served), said
    assert "Serve it with" not in said
    assert site.refresh(*RUINOUS)["outcome"] == "nothing new"
    site.log(3).unlink()
    outcome = site.refresh("train.max_steps=60")
    assert (outcome["outcome"], outcome["calls"]["new_answers"] + outcome["calls"]["new_held_out"]) == ("promoted", 60)


def test_the_status_outlasts_the_sigterm_that_another_ranks_exit_brings(site):
    site.log(2, count=1)
    script = "import atexit, signal; atexit.register(signal.raise_signal, signal.SIGTERM); "
    script += "from megatron_ext.recipes.launch import launch; launch('refresh', '')"
    done = subprocess.run([sys.executable, "-c", script, *site.settings], env=ENVIRONMENT, capture_output=True)
    assert done.returncode == 3


@pytest.mark.parametrize("kind", ["garbage", "another name", "another model"])
def test_a_week_of_bad_logs_is_not_promoted_or_remembered(site, kind, tmp_path):
    served, other = site.weights, predictable_target(tmp_path / "other", seed=1)
    if kind == "garbage":
        (site.logs / "week-2.jsonl").write_bytes(b'{"request": \xff week 2\n' * 40)
    else:
        site.log(2, calls(other, 2, model="other" if kind == "another name" else "served"))
    outcome = site.refresh()
    causes = {"garbage": "corrupt: 40 of 40 .*week-2.jsonl, line 1", "another name": "foreign: .* by other"}
    assert (outcome["outcome"], site.weights) == ("kept", served)
    assert re.search(causes.get(kind, "foreign: .* would hardly choose"), outcome["cause"])
    site.log(3)
    assert site.refresh()["outcome"] == "promoted"
    assert ("week 1" in site.kept_text(), "week 2" in site.kept_text()) == (True, False)


def test_sampled_answers_are_the_targets_own_and_are_judged_at_their_temperatures(site):
    unsaid = [row | {"request": row["request"] | {"temperature": None}} for row in calls(site.target, 3, 30, 1)]
    rows = [*calls(site.target, 2, 30, 0.7), *unsaid]
    site.log(2, [*rows, {"request": {"messages": []}}, {"request": rows[0]["request"], "status": 500}])
    outcome = site.refresh()
    assert (set(outcome["new"]["temperatures"]), set(outcome["old"]["temperatures"])) == ({"0.7", "1"}, {"0"})
    assert (outcome["calls"]["broken"], outcome["calls"]["new_prompts"]) == (1, 0)


def test_too_few_logs_wait_for_more(site):
    site.log(2, count=5)
    assert "too few" in site.refresh()["cause"]
    site.log(3)
    counts = site.refresh("train.max_steps=1")["calls"]
    assert counts["new_answers"] + counts["new_held_out"] == 65


def test_a_new_target_answers_its_predecessors_requests_anew(site, tmp_path):
    site.log(2)
    site.target = predictable_target(tmp_path / "successor", seed=1)
    site.log(3, model="successor")
    outcome = site.refresh()
    counts = outcome["calls"]
    assert (outcome["outcome"], counts["old_answers"]) == ("promoted", 0)
    assert min(counts["old_prompts"], counts["new_prompts"], counts["new_answers"]) > 30
    assert ("week 2" in site.kept_text("new_answers"), "week 3" in site.kept_text("*_prompts")) == (False, False)
    site.log(4, model="successor")
    assert site.refresh()["calls"]["old_prompts"] == 0
    successors = {
        tuple(row["response"]["choices"][0]["token_ids"][:3]) for n in (1, 2, 3) for row in calls(site.target, n)
    }
    replayed = [json.loads(line)["messages"][-1]["token_ids"] for line in site.kept_text("old_answers").splitlines()]
    assert {tuple(ids[:3]) for ids in replayed} <= successors
    assert "week 1" in site.kept_text("old_answers")


def test_a_starting_draft_is_the_first_version_and_one_command_goes_back_to_it(site, tmp_path):
    fresh = Site(tmp_path / "fresh", site.target)
    fresh.log(2)
    assert fresh.refresh(f"draft.path={site.home / 'current'}")["served"] == 2
    assert "a copy of current" in (fresh.home / "current" / "README.md").read_text()
    assert "Went back from version 2 to version 1" in recipe("rollback", f"output_dir={fresh.home}")
    assert fresh.weights == site.weights
    with pytest.raises(api.UserError, match="no version before 1"):
        fresh.roll_back()
    assert fresh.refresh()["outcome"] == "nothing new"
    fresh.log(3)
    outcome = fresh.refresh()
    assert (outcome["served_before"], outcome["served"]) == (1, 3)


def test_the_vocabulary_follows_the_traffic(site, tmp_path):
    fresh = Site(tmp_path / "fresh", site.target)
    fresh.log(1)
    fresh.refresh("draft.vocab_size=6")
    before = load_file(fresh.home / "current" / "model.safetensors")["t2d"]
    fresh.log(2, count=120, letters="XYZ!?")
    assert fresh.refresh()["outcome"] == "promoted"
    after = load_file(fresh.home / "current" / "model.safetensors")["t2d"]
    assert (int(after.sum()), after.equal(before)) == (6, False)


def test_purged_text_is_gone_and_is_not_read_again(site, tmp_path):
    shutil.rmtree(site.home / "text")
    assert not [name for name, data in contents(site.home).items() if b"week 1" in data]
    site.log(2)
    elsewhere = [f"features.dir={tmp_path / 'scratch'}", f"data.cache_dir={tmp_path / 'scratch'}"]
    assert site.refresh(*elsewhere, "features.cache=always")["calls"]["old_answers"] == 0
    assert "week 1" not in site.kept_text()
    assert [path.name for path in (tmp_path / "scratch").iterdir()] == ["digests"]
    assert next(site.home.glob("text/*")).stat().st_mode & 0o077 == 0


def test_a_failure_loses_nothing_and_does_not_hold_up_the_next_week(site):
    site.log(2)
    served = site.weights
    with pytest.raises(api.UserError, match=r"ower optimizer\.lr"):
        site.refresh("optimizer.lr=1e30")
    assert site.weights == served
    site.log(2).unlink()
    site.log(3)
    counts = site.refresh("train.max_steps=1")["calls"]
    assert counts["new_answers"] + counts["new_held_out"] == 120


def test_a_folder_of_another_use_is_no_home(site, evaluated_run):
    folder, _ = evaluated_run
    with pytest.raises(api.UserError, match="checkpoints was not written by a refresh"):
        site.refresh(f"output_dir={folder}")


def refresh_on_rank(_, settings):
    api.refresh(api.load_config(settings))


def test_two_ranks_judge_as_one_does(site, tmp_path):
    site.log(2)
    two = Site(shutil.copytree(site.home.parent, tmp_path / "two", symlinks=True), site.target)
    expected = site.refresh()
    for _ in range(2):
        on_ranks(2, refresh_on_rank, two.settings)
    _, found = json.loads((two.home / "refresh.json").read_text())["history"]
    assert (found["outcome"], found["new"]["served"]) == ("promoted", expected["new"]["served"])
    assert found["new"]["candidate"] == pytest.approx(expected["new"]["candidate"], rel=0.03)


def test_the_first_releases_home_goes_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "v1_refresh", tmp_path / "stored", symlinks=True)
    site = Site(folder, folder / "target")
    assert site.refresh()["outcome"] == "nothing new"
    site.log(2)
    outcome = site.refresh()
    assert (outcome["served_before"], outcome["calls"]["old_answers"], outcome["old"]["requests"]) == (1, 22, 8)
    assert outcome["calls"]["new_answers"] + outcome["calls"]["new_held_out"] == 60
    assert site.roll_back()["served"] == 1


def test_a_servers_plain_log_and_the_homes_own_files_spoil_nothing(site):
    site.home = site.home.rename(site.logs / "home")
    (site.home / "slurm").mkdir()
    (site.home / "slurm" / "scheduled.log").write_text("Submitted job 1\n")
    assert site.refresh()["outcome"] == "nothing new"
    site.log(2)
    (site.logs / "server.log").write_text("INFO all is well\n" * 200)
    outcome = site.refresh()
    assert (outcome["outcome"], outcome["calls"]["not_calls"]) == ("promoted", 200)


def test_waiting_calls_outlive_their_logs_when_more_are_held_out(site):
    site.log(2, count=20)
    assert "too few" in site.refresh("data.held_out=0.01")["cause"]
    site.log(2).unlink()
    counts = site.refresh("data.held_out=0.5", "train.max_steps=1")["calls"]
    assert (counts["new_answers"] + counts["new_held_out"], counts["new_held_out"] >= 5) == (20, True)


def test_a_held_out_call_with_no_prompt_is_a_broken_record(site):
    empty = {"request": {"prompt": ""}, "response": {"choices": [{"text": "hello"}]}}
    assert Split(0.5).holds_out(beginnings_of(conversation(empty)))
    site.log(2, [empty, *calls(site.target, 2)])
    assert site.refresh("data.held_out=0.5", "train.max_steps=1")["calls"]["broken"] == 1


def test_kept_calls_that_a_new_targets_template_refuses_are_left_out(site, tmp_path, log):
    refusing = "{% if 'week 1' in messages[0].content %}{{ raise_exception('Not that.') }}{% endif %}" + CHATML
    site.target = predictable_target(tmp_path / "successor", seed=1, template=refusing)
    site.log(2, model="successor")
    outcome = site.refresh()
    assert (outcome["outcome"], outcome["old"], outcome["calls"]["old_prompts"]) == ("promoted", None, 0)
    assert re.search("Left out 60 kept calls.*Not that", log.text)


def test_prompts_that_there_was_no_time_to_answer_are_kept(site):
    site.log(2, [{"messages": row["request"]["messages"]} for row in calls(site.target, 2, 30)])
    site.refresh("train.max_steps=1")
    (generated,) = site.home.glob("text/*/generated.jsonl")
    generated.write_text("".join(generated.read_text().splitlines(keepends=True)[3:]))
    site.log(3, count=1)
    assert site.refresh("train.max_steps=1")["calls"]["old_prompts"] == 3


def test_a_refresh_that_was_left_a_day_ago_takes_newer_logs_along(site):
    site.log(2)
    assert site.refresh("train.exit_after_steps=1")["outcome"] == "paused"
    site.log(3)
    os.utime(site.home / "refresh.json", (0, 0))
    counts = site.refresh()["calls"]
    assert counts["new_answers"] + counts["new_held_out"] == 120
    history = json.loads((site.home / "refresh.json").read_text())["history"]
    assert [one["outcome"] for one in history][:2] == ["promoted", "failed"]
