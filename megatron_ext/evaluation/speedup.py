"""Recommends a setting from a measured speed-up, and formats the table."""

from collections.abc import Sequence
from typing import Any

from megatron_ext.evaluation.wording import describe_subject


def recommend(rows: Sequence[dict[str, Any]]) -> list[dict[str, int | None]]:
    """Returns each concurrency's fastest chain whose slowest repeat beat the target's fastest, or None."""
    recommended = []
    for plain in (row for row in rows if not row["num_draft_tokens"]):
        gains = [
            row
            for row in rows
            if row["concurrency"] == plain["concurrency"]
            and row["tokens_per_s_range"][0] > plain["tokens_per_s_range"][1]
        ]
        best = max(gains, key=lambda row: row["tokens_per_s"])["num_draft_tokens"] if gains else None
        recommended.append({"concurrency": plain["concurrency"], "num_draft_tokens": best})
    return recommended


def describe_speedup(speedup: dict[str, Any]) -> str:
    how = "greedy"
    if speedup.get("as_logged"):
        temperatures = ", ".join(f"{value:g}" for value in speedup["temperatures"])
        how = f"on logged requests at their temperatures ({temperatures}), with prefix caching"
    lines = [
        f"Measured in vLLM on {speedup['device']}, {how}: the median and range of {speedup['repeats']} repeats",
        describe_subject(speedup),
        "requests  draft tokens  tokens/s                    ratio  acceptance  same text",
    ]
    for row in speedup["rows"]:
        rate = "{:,.1f} ({:,.1f} to {:,.1f})".format(row["tokens_per_s"], *row["tokens_per_s_range"])
        line = f"{row['concurrency']:>8}  {row['num_draft_tokens'] or 'none':>12}  {rate:<26}"
        if row["num_draft_tokens"]:
            line += f"  {row['ratio']:.2f}x  {row['acceptance_length'] or 1:>10.3f}"
            line += f"  {row['same_answers']} of {row['prompts']}"
        lines.append(line.rstrip())
    for choice in speedup["recommended"]:
        count = choice["num_draft_tokens"]
        verdict = (
            f"serve num_speculative_tokens={count}" if count else "no chain gains beyond the spread; serve no draft"
        )
        lines.append(f"at {choice['concurrency']} at a time: {verdict}")
    return "\n  ".join(lines)
