import numpy as np
import pytest

from megatron_ext.evaluation import intervals
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.evaluation.intervals import acceptance_interval, paired_difference, paired_gain

TRIALS = 400
# Three standard errors of a 95% rate over that many trials.
COVERS = pytest.approx(0.95, abs=0.033)
EASE = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85])
LENGTHS = np.array([40, 12, 30, 25, 8, 20, 16, 10])


def truth(gain=0.0):
    return 1 + 3 * np.average(EASE + gain, weights=LENGTHS)


def answers(random, kinds, gain=0.0):
    """Prompts differ in ease and in length, so rounds taken as independent would give far too narrow an interval."""
    return [random.binomial(3, EASE[kind] + gain, LENGTHS[kind]).tolist() for kind in kinds]


@pytest.mark.parametrize("prompts", [10, 50])
def test_the_intervals_cover_at_their_stated_rate(prompts, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    random, covered = np.random.default_rng(0), []
    for _ in range(TRIALS):
        kinds = random.integers(len(EASE), size=prompts)
        baseline, better = answers(random, kinds), answers(random, kinds, gain=0.05)
        low, high = acceptance_interval(baseline, 3)
        least, most = paired_difference(better, baseline)["difference_interval"]
        covered.append([low <= truth() <= high, least <= truth(0.05) - truth() <= most])
    assert np.mean(covered, 0).tolist() == [COVERS, COVERS]


def test_pairing_sees_a_gain_that_the_two_intervals_hide():
    random = np.random.default_rng(0)
    kinds = random.integers(len(EASE), size=80)
    baseline, better = answers(random, kinds), answers(random, kinds, gain=0.05)
    ours, theirs, found = tally_prompts(better, 3), tally_prompts(baseline, 3), paired_difference(better, baseline)
    assert ours["interval"][0] < theirs["interval"][1]
    assert found["difference"] == pytest.approx(ours["acceptance_length"] - theirs["acceptance_length"])
    assert (found["verdict"], paired_difference(baseline, better)["verdict"]) == ("better", "worse")
    assert found == paired_difference(better, baseline)


@pytest.mark.parametrize("prompts", [10, 50])
def test_a_draft_that_is_no_better_seldom_shows_a_gain(prompts, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    random, verdicts = np.random.default_rng(0), []
    for _ in range(TRIALS):
        kinds = random.integers(len(EASE), size=prompts)
        verdicts.append(paired_gain(answers(random, kinds), answers(random, kinds))["verdict"])
    assert max(map(verdicts.count, ["better", "worse"])) / TRIALS < 0.05  # Three standard errors above 2.5%.


def test_one_very_large_gain_does_not_hide_many_small_ones_and_a_few_alone_prove_nothing():
    baseline = [[0] * 12] * 17
    rounds = [[3] * 12, *([1] + [0] * (6 + index % 5) for index in range(12)), *baseline[13:]]
    assert (paired_gain(rounds, baseline)["verdict"], paired_gain(baseline, rounds)["verdict"]) == (
        "better",
        "worse",
    )
    assert paired_difference(rounds, baseline)["verdict"] == "unclear"
    assert paired_gain([*rounds[:4], *baseline[4:]], baseline)["verdict"] == "unclear"


def test_too_little_evidence_gives_no_interval_and_no_verdict():
    rounds = [[index % 3, 1] for index in range(30)]
    assert acceptance_interval([*rounds[:4], [], []], 3) is None
    assert paired_difference(rounds, rounds) == {"difference": 0, "difference_interval": [0, 0], "verdict": "unclear"}
    assert paired_difference([[3, 3], *rounds[1:]], rounds)["verdict"] == "unclear"
    assert paired_difference([[]], [[]]) == {"difference": None, "difference_interval": None, "verdict": "unclear"}
