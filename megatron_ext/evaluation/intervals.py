"""Confidence intervals for an acceptance length, and for the difference between two drafts.

The rounds of one answer are not independent, so whole prompts are resampled. The interval is the symmetric bootstrap-t,
which keeps its rate with few prompts, where the bootstrap's plain percentiles are too narrow.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

CONFIDENCE = 0.95
FEWEST_PROMPTS = 5
_RESAMPLES = 2000
_DRAWS_AT_ONCE = 1 << 20
_ROUNDING = 1e-12
_DIFFERENCE = np.array([1, -1])

type Rounds = Sequence[Sequence[int]]
"""The number of accepted draft tokens in each round of each prompt's answer."""


def acceptance_interval(rounds: Rounds, num_draft_tokens: int, seed: int = 0) -> list[float] | None:
    """Returns the confidence interval of the acceptance length, or None if the prompts are too few."""
    found = _interval(_totals([rounds]), np.array([1]), seed)
    return None if found is None else [min(max(1 + end, 1.0), 1.0 + num_draft_tokens) for end in found]


def paired_difference(rounds: Rounds, baseline: Rounds, seed: int = 0) -> dict[str, Any]:
    """Returns one draft's acceptance length minus another's, on the same prompts in the same order."""
    totals = _totals([rounds, baseline])
    return _compared(totals, _interval(totals, _DIFFERENCE, seed))


def paired_gain(rounds: Rounds, baseline: Rounds, seed: int = 0) -> dict[str, Any]:
    """Like `paired_difference`, but the interval comes from the differences on random halves of the prompts.

    That is the interval of the sign-flip test (Hartigan, 1969), which is exact if either draft is as likely to lead
    on a prompt. One very large gain widens the bootstrap-t's interval until it includes 0, which would stall a gate.
    """
    totals, random = _totals([rounds, baseline]), np.random.default_rng(seed)
    if len(totals) < FEWEST_PROMPTS:
        return _compared(totals, None)
    halves = random.integers(2, size=(_RESAMPLES, len(totals)))
    sums = np.tensordot(halves[halves.any(1)], totals, 1)
    differences, tail = (sums[..., 0] / sums[..., 1]) @ _DIFFERENCE, (1 - CONFIDENCE) / 2
    return _compared(totals, np.quantile(differences, [tail, 1 - tail], method="nearest").tolist())


def _compared(totals: np.ndarray, interval: list[float] | None) -> dict[str, Any]:
    verdict = "unclear"
    if interval and not interval[0] <= 0 <= interval[1]:
        verdict = "better" if interval[0] > 0 else "worse"
    difference = float(_estimate(totals, _DIFFERENCE)[0]) if len(totals) else None
    return {"difference": difference, "difference_interval": interval, "verdict": verdict}


def _totals(drafts: Sequence[Rounds]) -> np.ndarray:
    """Returns the accepted draft tokens and the rounds, as [prompts, drafts, 2].

    An answer with no round is left out.
    """
    rows = [[(sum(one), len(one)) for one in prompt] for prompt in zip(*drafts, strict=True) if all(prompt)]
    return np.array(rows, float)


def _estimate(totals: np.ndarray, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the signed sum of the drafts' ratios, and its standard error by the delta method.

    `totals` is [..., prompts, drafts, 2].
    """
    accepted, rounds = totals[..., 0], totals[..., 1]
    all_rounds = rounds.sum(-2, keepdims=True)
    ratios = accepted.sum(-2, keepdims=True) / all_rounds
    influence = ((accepted - ratios * rounds) / all_rounds * signs).sum(-1)
    return (ratios * signs).sum((-2, -1)), np.linalg.norm(influence, axis=-1)


def _interval(totals: np.ndarray, signs: np.ndarray, seed: int) -> list[float] | None:
    prompts, random = len(totals), np.random.default_rng(seed)
    if prompts < FEWEST_PROMPTS:
        return None
    centre, error = _estimate(totals, signs)
    if error < _ROUNDING:
        return [float(centre)] * 2
    distances, at_once = [], max(_DRAWS_AT_ONCE // prompts, 1)
    for done in range(0, _RESAMPLES, at_once):
        drawn = random.integers(prompts, size=(min(at_once, _RESAMPLES - done), prompts))
        centres, errors = _estimate(totals[drawn], signs)
        distances.append(np.where(errors < _ROUNDING, np.inf, abs(centres - centre) / errors.clip(_ROUNDING)))
    reach = error * np.quantile(np.concatenate(distances), CONFIDENCE, method="higher")
    # Infinite when so few prompts differ from the rest that many resamples have none of them.
    return [float(centre - reach), float(centre + reach)] if np.isfinite(reach) else None
