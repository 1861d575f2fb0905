"""Figures that can be set beside a paper's: whole answers, the mean by prompt, and each set at two temperatures."""

import numpy as np
import pytest
import yaml

from megatron_ext import api
from megatron_ext.config import Config
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.run.folder import RunFolder
from megatron_ext.settings.answers import with_answer_length
from tests.support.runs import train
from tests.support.targets import write_lines


def without(settings, key):
    return [setting for setting in settings if not setting.startswith(f"{key}=")]


@pytest.mark.parametrize(
    ("answers", "limit"), [([5, 9], 128), ([200] * 95 + [9000] * 5, 256), ([200] * 94 + [9000] * 6, 9024)]
)
def test_the_limit_has_room_for_most_of_the_corpuss_answers(answers, limit):
    assert with_answer_length(Config(), np.array(answers)).eval.max_new_tokens == limit


def test_the_users_own_limit_wins_even_if_it_is_the_placeholder():
    config = api.load_config(["eval.max_new_tokens=128"])
    assert with_answer_length(config, np.array([900])).eval.max_new_tokens == 128


def test_the_mean_by_prompt_counts_a_short_answer_as_much_as_a_long_one():
    figures = tally_prompts([[3], [0, 0, 1], []], 3)
    assert (figures["acceptance_length"], figures["mean_by_prompt"]) == (2, pytest.approx((4 + 4 / 3) / 2))


@pytest.mark.slow
def test_answers_are_as_long_as_the_corpuss_and_end_with_the_context(tiny_run, tmp_path):
    rows = [{"prompt": f"say {number}", "completion": "la " * 80} for number in range(3)]
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "red"}, {"prompt": "sea " * 80}])
    settings = [*without(tiny_run, "eval.max_new_tokens"), f"data.train={write_lines(tmp_path / 'a.jsonl', rows)}"]
    settings += [f"data.eval={prompts}", "train.max_steps=1", "eval.every=null", "train.micro_batch_tokens=512"]
    evaluation = train(*settings).evaluation
    assert (evaluation["max_new_tokens"], evaluation["prompts"]) == (256, 2)
    assert evaluation["rounds"] * evaluation["acceptance_length"] > 2 * 128
    assert api.evaluate(api.load_config(settings)) == evaluation

    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    stored["eval"]["max_new_tokens"] = 8  # A run that began with another limit keeps it.
    RunFolder(tmp_path / "run").write("config.yaml", yaml.safe_dump(stored))
    assert train(*settings).evaluation["max_new_tokens"] == 8


def test_the_experiment_gives_each_set_at_two_temperatures(evaluated_run, tmp_path, log):
    sets = {
        "gsm8k": [{"question": "One and two?", "answer": "3"}, {"question": "Two and two?", "answer": "4"}],
        "humaneval": [{"task_id": "HumanEval/0", "prompt": "def red():", "canonical_solution": "pass"}],
        "mt_bench": [{"category": name, "turns": [f"A {name}.", "Again."]} for name in ("poem", "sum", "plan")],
    }
    (tmp_path / "sets").mkdir()
    for name, rows in sets.items():
        write_lines(tmp_path / "sets" / f"{name}.jsonl", rows)
    settings = [*evaluated_run[1], "experiment=paper_sets", f"data.eval={tmp_path / 'sets'}"]
    greedy, sampled = api.evaluate(api.load_config(settings))["by_temperature"]
    assert (greedy["temperature"], sampled["temperature"]) == (0, 1)
    for figures in (greedy, sampled):
        assert {name: part["prompts"] for name, part in figures["by_group"].items()} == {
            name: len(rows) for name, rows in sets.items()
        }
    assert log.text.count("the mean of these 3: ") == 2
