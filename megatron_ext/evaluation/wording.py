"""Puts an evaluation into words."""

import itertools
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from megatron_ext.evaluation.advice import FREE_TITLES, estimated_advice
from megatron_ext.evaluation.intervals import CONFIDENCE
from megatron_ext.publishing.advice import Advice

_VERDICTS = {
    "better": "This draft is better than the baseline",
    "worse": "This draft is worse than the baseline",
    "unclear": "These prompts can't tell this draft from the baseline",
}


def describe(evaluation: dict[str, Any], with_groups: bool = True) -> str:
    """Describes an evaluation. The groups' names come from the data, so a model card leaves them out."""
    memorised = ", on prompts that it was trained on" if evaluation.get("seen_included") else ""
    lines = [f"Acceptance length {_figure(evaluation)}, greedy{memorised}", describe_subject(evaluation)]
    rates = " ".join(f"{count / max(evaluation['rounds'], 1):.1%}" for count in evaluation["accepted_per_position"])
    lines.append(f"accepted by position: {rates}")
    lines += _groups(evaluation["by_group"]) if with_groups else []
    lines += [f"{name}: {_figure(part)}" for name, part in evaluation.get("by_images", {}).items()]
    lines += [f"after {span} tokens of context: {_figure(part)}" for span, part in evaluation["by_context"].items()]
    for sampled in evaluation.get("by_temperature", [])[1:]:
        lines.append(f"at temperature {sampled['temperature']:g}: {_figure(sampled)}")
        lines += [f"  {line}" for line in _groups(sampled["by_group"]) if with_groups]
    if baseline := evaluation["baseline"]:
        lines += [
            f"the baseline {_quoted(baseline['draft'])}: {_figure(baseline)}",
            f"{_VERDICTS[baseline['verdict']]}: {_difference(baseline)}",
            *(f"  {_quoted(name)}: {_difference(part)}" for name, part in baseline["by_group"].items() if with_groups),
            *(f"  {name}: {_difference(part)}" for name, part in baseline.get("by_images", {}).items()),
        ]
    for name, counted in evaluation.get("free", {}).items():
        speed_up = evaluation["serving"]["free"][name]["estimated_speed_up"]
        lines.append(f"{FREE_TITLES[name]}, with no training: {_figure(counted)}; an estimated {speed_up:.2f}x")
    lines += _by_chain_length(evaluation)
    if len(evaluation["recommended"]) == 1:
        lines.append("eval.temperatures=[0.7,1] measures sampling too.")
    if "serving" not in evaluation:
        return "\n  ".join([*lines, "The speed-up is an estimate for one request at a time."])
    advice = estimated_advice(evaluation["serving"])
    first = [f"{advice.beaten_by}\n"] if advice.beaten_by else []
    return "".join(first) + "\n  ".join([*lines, *_by_load(advice), evaluation["speed_up_assumes"]])


def describe_assumptions(serving: dict[str, Any]) -> str:
    return (
        f"The speed-up is estimated for {serving['hardware']} (plan.gpu) and {serving['concurrency']} requests in "
        f"flight (plan.concurrency), with prompts of {serving['prompt_tokens']:,.0f} tokens and answers of "
        f"{serving['answer_tokens']:,.0f}, and no prefix cache. measure_speedup gives the real figure."
    )


def _by_load(advice: Advice) -> list[str]:
    gains = advice.shown
    return [
        "by load, greedy:",
        "  requests     " + "".join(f"{gain.concurrency:>7}" for gain in gains),
        "  draft tokens " + "".join(f"{gain.count or 'none':>7}" for gain in gains),
        "  speed-up     " + "".join(f"{gain.speed_up:>6.2f}x" for gain in gains),
        *advice.limit(),
    ]


def _by_chain_length(evaluation: dict[str, Any]) -> list[str]:
    lines = []
    for best in evaluation["recommended"]:
        rows = [row for row in evaluation["by_chain_length"] if row["temperature"] == best["temperature"]]
        count = best["num_draft_tokens"]
        advice = f"serve num_speculative_tokens={count}" if count else "no chain length gains, so none is recommended"
        lines += [
            f"at temperature {best['temperature']:g}, {advice}:",
            "  draft tokens " + "".join(f"{row['num_draft_tokens']:>7}" for row in rows),
            "  acceptance   " + "".join(f"{row['acceptance_length'] or 1:>7.3f}" for row in rows),
            "  speed-up     " + "".join(f"{row['estimated_speed_up']:>6.2f}x" for row in rows),
        ]
    return lines


def describe_subject(measurement: dict[str, Any]) -> str:
    return f"Measured with {measurement.get('target', 'its target')}. {describe_prompts(measurement)}"


def describe_prompts(facts: dict[str, Any]) -> str:
    """Says whether the prompts were unseen. A measurement of version 1 doesn't record that."""
    sentences = []
    if count := facts.get("seen_included"):
        sentences.append(f"A check of memorising (eval.seen=true): {count} prompts are also in the training data.")
    if count := facts.get("seen_left_out"):
        sentences.append(f"Left out {count} prompts that are also in the training data.")
    if not facts.get("training_data_known"):
        sentences.append("The draft's training data is unknown, in whole or in part, so it may have seen some prompts.")
    elif not facts["seen_included"]:
        sentences.append("The draft was trained on none of the prompts.")
    if count := facts.get("repeats_left_out"):
        sentences.append(f"Left out {count} repeats.")
    return " ".join(sentences)


def _groups(groups: dict[str, dict[str, Any]]) -> list[str]:
    """Returns a line for each group, and one for their mean, in which a small group counts as much as a large one."""
    lines = [f"{_quoted(name)}: {_figure(part)}" for name, part in groups.items()]
    counted = [part for part in groups.values() if part.get("mean_by_prompt")]
    if len(counted) > 1:
        pooled, by_prompt = (fmean(part[key] for part in counted) for key in ("acceptance_length", "mean_by_prompt"))
        lines.append(f"the mean of these {len(counted)}: {pooled:.3f} ({by_prompt:.3f} by prompt)")
    return lines


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _figure(counted: dict[str, Any]) -> str:
    if not counted["rounds"]:
        return "unknown (every answer ended at its first token)"
    basis = f"{counted['rounds']} rounds"
    if "prompts" in counted:
        basis = f"{_interval(counted['interval'], '.3f')}; {counted['prompts']} prompts, {basis}"
    if "mean_by_prompt" in counted:
        basis += f"; {counted['mean_by_prompt']:.3f} by prompt"
    return f"{counted['acceptance_length']:.3f} with {counted['num_draft_tokens']} draft tokens ({basis})"


def _difference(compared: dict[str, Any]) -> str:
    if compared["difference"] is None:
        return "no rounds to compare"
    interval = _interval(compared["difference_interval"], "+.3f")
    return f"{compared['difference']:+.3f} ({interval}; paired over {compared['prompts']} prompts)"


def _interval(ends: Sequence[float] | None, style: str) -> str:
    if ends is None:
        return "too few prompts, or too alike, for an interval"
    return f"{CONFIDENCE:.0%} interval {ends[0]:{style}} to {ends[1]:{style}}"


def sample_pieces(tokenizer: Any, answer: Sequence[int], accepted: Sequence[int]) -> list[dict[str, Any]]:
    """Splits an answer's text into stretches of accepted draft tokens and stretches of the target's own tokens."""
    guessed = [False, *(flag for count in accepted for flag in [True] * count + [False])]
    pieces, shown, end = [], "", 0
    for flag, run in itertools.groupby(guessed[: len(answer)]):
        end += len(list(run))
        text = tokenizer.decode(answer[:end]).rstrip("\ufffd")  # A character may span tokens.
        pieces.append({"text": text[len(shown) :], "guessed": flag})
        shown = text
    return pieces
