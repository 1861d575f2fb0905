"""Reads from a run's own curve whether more data, or more steps, would pay."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

type Rows = Sequence[dict[str, Any]]

_PAYS = 0.02
"""The least rise in acceptance length for which doubling a run is worth it."""
_DEPTHS, _LEAST_POINTS = 3, 4
_LEAST_TOKENS = 2000
"""With fewer answer tokens in a stretch of the curve, its accuracy is mostly noise."""


def more_data(rows: Rows) -> str:
    """Judges by the first epoch, in which every step's accuracy is on text that the draft has not seen."""
    rise = _rise_in_last_doubling([row for row in rows if row.get("epoch") == 1])
    if rise is None:
        return "The first epoch has too few points on the curve to tell whether more data would pay."
    finding = f"on new text, the last doubling of the tokens changed the acceptance length by about {rise:+.0%}"
    return f"More data would {'probably pay' if rise >= _PAYS else 'gain little'}: {finding}."


def more_steps(rows: Rows) -> str:
    """Judges by the evaluations in training. Without them, a curve on repeated text can show only that it is flat."""
    scores = [(row["step"], row["eval_acceptance_length"]) for row in rows if row.get("eval_acceptance_length")]
    earlier = [(step, score) for step, score in scores if step <= 0.75 * scores[-1][0]]
    if earlier and not any(row.get("eval_seen_included") for row in rows):
        (end, last), best = scores[-1], max(score for _, score in scores)
        start, first = min(earlier, key=lambda point: abs(point[0] - end / 2))
        finding = f"from step {start:,} to {end:,}, the held-out acceptance length went from {first:.2f} to {last:.2f}"
        if last < (1 - _PAYS / 2) * best:
            return f"More steps would not pay: the held-out acceptance length fell from {best:.2f} to {last:.2f}."
        return f"More steps would {'probably pay' if last >= (1 + _PAYS) * first else 'gain little'}: {finding}."
    rise = _rise_in_last_doubling(rows)
    if rise is None:
        return "The run is too short to tell whether more steps would pay."
    if rise < _PAYS:
        return "More steps would gain little: the training curve is flat over the run's second half."
    if rows[-1]["epoch"] == 1:
        return "More steps would probably pay: the curve was still rising, and no epoch was repeated."
    return (
        "The curve can't tell whether more steps would pay, since it rose on repeated text. "
        f"A run with eval.every={max(rows[-1]['step'] // 4, 1)} would show that."
    )


def _rise_in_last_doubling(rows: Rows) -> float | None:
    """Compares the last quarter of the tokens with that of their first half. Returns None for a short curve."""
    rows = [row for row in rows if row.get("accuracy") and None not in row["accuracy"][:_DEPTHS]]
    tokens = np.array([row["tokens"] for row in rows], float)
    if len(rows) < _LEAST_POINTS or tokens.sum() / 8 < _LEAST_TOKENS:
        return None
    lengths = [1 + sum(itertools.accumulate(row["accuracy"][:_DEPTHS], operator.mul)) for row in rows]
    middles = (tokens.cumsum() - tokens / 2) / tokens.sum()
    last_quarter = np.linspace(3 / 4, 1, 256)
    then, now = (np.interp(stretch, middles, lengths).mean() for stretch in (last_quarter / 2, last_quarter))
    return float(now / then - 1)
