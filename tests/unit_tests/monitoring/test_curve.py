"""What the report reads from a run's curve, and the count of its hours."""

import math
import time

import pytest

from megatron_ext.errors import Interrupted, UserError
from megatron_ext.monitoring import spending
from megatron_ext.monitoring.curve import more_data, more_steps
from megatron_ext.monitoring.spending import Spending, hours_spent


def curve(per_doubling, steps=64, epochs=1, scores=None):
    rows = []
    for step in range(1, steps + 1):
        accuracy = 0.3 + per_doubling * math.log2(step)
        rows.append({"step": step, "epoch": math.ceil(step * epochs / steps), "tokens": 1000, "accuracy": [accuracy]})
    for step, score in (scores or {}).items():
        rows[step - 1]["eval_acceptance_length"] = score
    return rows


@pytest.mark.parametrize(
    ("rows", "data", "steps"),
    [
        (curve(0.05), "by about +3%", "probably pay"),
        (curve(0.001), "gain little", "gain little"),
        (curve(0.05, steps=4), "too few points", "too short"),
        (curve(0.05, epochs=2), "probably pay", "eval.every=16 would show"),
        (curve(0.05, epochs=2, scores={16: 1.5, 32: 1.8, 64: 2.0}), "probably pay", "probably pay: from step 32 to 64"),
        (curve(0.05, epochs=2, scores={32: 1.99, 64: 2.0}), "probably pay", "gain little"),
        (curve(0.05, epochs=2, scores={32: 1.8, 48: 2.1, 64: 2.0}), "probably pay", "not pay"),
    ],
)
def test_the_curve_says_what_would_pay(rows, data, steps):
    assert data in more_data(rows)
    assert steps in more_steps(rows)


def test_hours_add_up_over_commands_and_a_refusal_adds_none(tmp_path):
    def command(recipe, hours, error=None):
        with Spending().counting(tmp_path, recipe, "cuda", 8, time.monotonic() - 3600 * hours):
            if error:
                raise error

    command("generate", 1)
    with pytest.raises(Interrupted):
        command("train", 2, Interrupted("SIGTERM"))
    with pytest.raises(UserError):
        command("train", 5, UserError("No."))
    command("train", 0.5)
    assert hours_spent(tmp_path)["cuda"] == pytest.approx({"generate": 8, "train": 20}, rel=0.05)


def test_a_command_that_is_still_running_is_counted_once(tmp_path, monkeypatch):
    monkeypatch.setattr(spending, "_EVERY_S", 0.001)
    with Spending().counting(tmp_path, "train", "cpu", 1, time.monotonic() - 3600):
        while not hours_spent(tmp_path):  # This is what a kill would leave.
            time.sleep(0.001)
    assert hours_spent(tmp_path)["cpu"]["train"] == pytest.approx(1, rel=0.05)
