"""`train.minutes`, against a clock that only the run's own work moves. No real time is judged."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_ext import api
from megatron_ext.files import read_sealed, write_sealed
from megatron_ext.generation.journal import Journal
from megatron_ext.training.pace import Pace
from megatron_ext.training.trainer import Trainer
from tests.support.ranks import on_ranks
from tests.support.runs import column, draft_difference, evaluate, train
from tests.support.targets import conversations, write_lines

WITH_A_CLOCK = ["stages", "run.generation", "run.budget", "training.pace", "evaluation.rehearsal"]
TEN_MINUTES = ["train.minutes=10", "optimizer.schedule=linear", "optimizer.min_lr_ratio=0", "log.every=100"]


class Clock:
    def __init__(self, monkeypatch):
        self.now, self._monkeypatch = 1.0, monkeypatch
        for module in WITH_A_CLOCK:
            monkeypatch.setattr(f"megatron_ext.{module}.time", SimpleNamespace(monotonic=lambda: self.now))

    def charge(self, owner, name, seconds):
        """Each call of that method takes `seconds()`."""
        method = getattr(owner, name)

        def slow(*arguments):
            self.now += seconds()
            return method(*arguments)

        self._monkeypatch.setattr(owner, name, slow)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.mark.parametrize("seed", range(20))
def test_the_last_step_ends_just_before_the_deadline_though_the_speed_drifts(clock, seed):
    random, pace, step, last = np.random.default_rng(seed), Pace(0, 1000, None), 0, 5 * 10 ** (seed % 5)
    early, late = random.uniform(0.5, 3, 2)
    clock.now += 60  # The first step compiles.
    while (step := step + 1) < last:
        last = pace.last_step(step, last)
        clock.now += (early if clock.now < 400 else late) * random.uniform(0.5, 1.5)
    assert 990 < clock.now < 1005


def test_a_run_uses_its_time_and_ends_within_it_at_its_lowest_rate(tiny_run, tiny_data, tmp_path, clock):
    clock.charge(Trainer, "step", lambda: 20 if clock.now < 300 else 10)
    settings = [*tiny_run, f"data.eval={tiny_data[1]}", "eval.temperatures=[0.7]"]
    timed = train(*settings, *TEN_MINUTES, "log.every=1").evaluation
    rates = column(tmp_path / "run", "lr")
    assert 540 < clock.now < 600
    assert rates[-1] < 0.04 * max(rates)
    assert rates[np.argmax(rates) :] == sorted(rates[np.argmax(rates) :], reverse=True)
    by_speculating = evaluate(*settings)
    assert timed["accepted_per_position"] == by_speculating["accepted_per_position"]
    assert timed["by_chain_length"][:3] == by_speculating["by_chain_length"][:3]


@pytest.mark.parametrize(("pauses", "seconds_later"), [([1], 20), ([1, 3], 20), ([4], 40), ([4], 5)])
def test_a_resumed_run_uses_what_is_left_of_its_time_and_no_more(tiny_run, tmp_path, clock, pauses, seconds_later):
    speed, waited = SimpleNamespace(seconds=20), 0
    clock.charge(Trainer, "step", lambda: speed.seconds)
    for step in pauses:
        train(*tiny_run, *TEN_MINUTES, f"train.exit_after_steps={step}")
        clock.now, waited = clock.now + 5000, waited + 5000
    speed.seconds = seconds_later
    assert train(*tiny_run, *TEN_MINUTES).draft
    assert 580 - seconds_later < clock.now - waited < 600


def test_a_resumed_run_with_no_time_left_still_gives_its_draft(tiny_run, tmp_path, clock, log):
    clock.charge(Trainer, "step", lambda: 700)
    train(*tiny_run, *TEN_MINUTES, "train.exit_after_steps=1")
    for change, said in [("train.minutes=20", "train.minutes was 10"), ("train.max_steps=30", "keeps the steps")]:
        with pytest.raises(api.UserError, match=said):
            train(*tiny_run, *TEN_MINUTES, change)
    assert train(*tiny_run, *TEN_MINUTES).draft
    assert column(tmp_path / "run", "step")[-1] == 2
    assert "train.minutes=10 is used up" in log.text


@pytest.mark.parametrize(("seconds_later", "steps"), [(10, 11), (100, 7)])
def test_a_checkpoint_without_its_time_keeps_its_plan_if_that_fits(tiny_run, tmp_path, clock, seconds_later, steps):
    speed = SimpleNamespace(seconds=50)
    clock.charge(Trainer, "step", lambda: speed.seconds)
    train(*tiny_run, *TEN_MINUTES, "train.exit_after_steps=4")
    (path,) = tmp_path.glob("run/checkpoints/*/manifest.json")
    write_sealed(path, {key: value for key, value in read_sealed(path).items() if key != "budget"})
    speed.seconds = seconds_later
    train(*tiny_run, *TEN_MINUTES)
    assert column(tmp_path / "run", "step")[-1] == steps


def test_with_time_to_spare_the_other_limits_give_the_same_run_as_without(tiny_run, tmp_path, clock):
    clock.charge(Trainer, "step", lambda: 1)
    train(*tiny_run, *TEN_MINUTES, "train.epochs=1", "train.exit_after_steps=1")
    train(*tiny_run, *TEN_MINUTES)
    train(*tiny_run, *TEN_MINUTES, "train.epochs=1", "train.minutes=null", f"output_dir={tmp_path / 'untimed'}")
    assert draft_difference(tmp_path / "run", tmp_path / "untimed") == 0


def test_a_budget_that_start_up_uses_is_refused_by_name(tiny_run, tmp_path):
    with pytest.raises(api.UserError, match=r"train\.minutes=0\.001 leaves no time to train"):
        train(*tiny_run, "train.minutes=0.001")
    assert train(*tiny_run, "train.max_steps=1").draft


def test_generation_stops_at_half_of_the_budget_and_a_later_call_finishes_it(tiny_run, tmp_path, clock, log):
    clock.charge(Journal, "append", lambda: 40)
    clock.charge(Trainer, "step", lambda: 50)
    prompts, answers = write_lines(tmp_path / "prompts.jsonl", conversations(30)), tmp_path / "answers.jsonl"
    settings = [*tiny_run, "data.train=null", f"generate.prompts={prompts}", f"generate.output={answers}"]
    settings += ["generate.max_new_tokens=4", "generate.batch_size=2"]
    assert train(*settings, *TEN_MINUTES).draft
    assert clock.now < 600
    assert [json.loads(line)["index"] < 8 for line in answers.read_text().splitlines()].count(False) > 3
    assert "Wrote 8 conversations of 30" in log.text
    shutil.rmtree(tmp_path / "run")
    api.generate(api.load_config(settings))
    assert len(answers.read_text().splitlines()) == 30


def timed_rank(world, settings):
    with pytest.MonkeyPatch.context() as monkeypatch:
        Clock(monkeypatch).charge(Trainer, "step", lambda: [100, 7][world.rank])
        return train(*settings).evaluation["prompts"]


def test_ranks_whose_clocks_differ_follow_the_first(tiny_run, tiny_data, tmp_path):
    assert on_ranks(2, timed_rank, [*tiny_run, *TEN_MINUTES, f"data.eval={tiny_data[1]}"]) == [4, 4]
    assert column(tmp_path / "run", "step") == [5]
