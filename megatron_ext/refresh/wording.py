"""Describes the outcomes of refreshes, for the log, the page and the model card."""

from collections.abc import Sequence
from typing import Any

from megatron_ext.evaluation.intervals import CONFIDENCE
from megatron_ext.evaluation.ngram import LONGEST, SHORTEST
from megatron_ext.refresh.ledger import Outcome

_MOST_ANCESTORS = 12
_RESTART = "Restart the engine, unless `serve` started it with a draft."


def describe_outcome(outcome: Outcome) -> str:
    served = f"version {outcome['served']}" if outcome["served"] else None
    headline = {
        "promoted": f"Promoted {served}. {_RESTART}",
        "kept": f"Kept {served}, as {outcome['cause']}."
        if served
        else f"There is no draft yet, as {outcome['cause']}.",
        "rolled back": f"Went back from version {outcome['served_before']} to {served}. {_RESTART}",
        "paused": "The candidate is not finished, so nothing was judged.",
        "nothing new": "The logs have nothing new.",
    }[outcome["outcome"]]
    return "\n  ".join([headline, *describe_gate(outcome)])


def describe_gate(outcome: Outcome) -> list[str]:
    lines = [line for age in ("new", "old") if outcome[age] for line in _comparison(age, outcome[age])]
    if outcome["new"] and outcome["new"]["ngram"] > max(outcome["new"]["candidate"], outcome["new"]["served"]):
        settings = f'"method": "ngram", "prompt_lookup_min": {SHORTEST}, "prompt_lookup_max": {LONGEST}'
        lines.append(f"N-gram lookup accepts more than either draft, and needs none. In vLLM it is {settings}.")
    return lines


def describe_calls(calls: dict[str, int]) -> str:
    new, old = (calls[f"{age}_answers"] + calls[f"{age}_prompts"] for age in ("new", "old"))
    answered = calls["new_prompts"] + calls["old_prompts"]
    return f"{new:,} new calls and {old:,} old ones" + (f", {answered:,} for the target to answer" if answered else "")


def describe_lineage(history: Sequence[Outcome]) -> str:
    """Describes the lineage of the last outcome's version, with a line for it and for each of its ancestors."""
    made = {one["served"]: one for one in history if one["outcome"] in ("promoted", "adopted")}
    lines, number = [], history[-1]["served"]
    while number:
        outcome = made[number]
        if outcome["outcome"] == "adopted":
            lines.append(f"version {number}, {outcome['date']}: a copy of {outcome['source']}")
        else:
            start = f"version {outcome['served_before']}" if outcome["served_before"] else outcome["source"]
            lines.append(f"version {number}, {outcome['date']}: from {start}, on {describe_calls(outcome['calls'])}")
        number = outcome["served_before"]
    if (more := len(lines) - _MOST_ANCESTORS) > 1:
        lines[_MOST_ANCESTORS - 1 : -1] = [f"({more} more)"]
    return "\n".join(lines)


def _comparison(age: str, figures: dict[str, Any]) -> list[str]:
    ends = figures["difference_interval"]
    interval = f"{CONFIDENCE:.0%} interval {ends[0]:+.3f} to {ends[1]:+.3f}" if ends else "too few for an interval"
    temperatures = ", ".join(f"{count} at {value}" for value, count in figures["temperatures"].items())
    return [
        f"{age} traffic: acceptance length {figures['candidate']:.3f} against the served {figures['served']:.3f} "
        f"({interval}), and {figures['ngram']:.3f} by n-gram lookup",
        f"  {figures['num_draft_tokens']} draft tokens; held-out requests by temperature: {temperatures}",
    ]
