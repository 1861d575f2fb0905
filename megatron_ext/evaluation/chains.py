"""Estimates the speed-up of each chain length, and chooses the number of draft tokens to serve."""

from collections.abc import Sequence
from typing import Any

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.evaluation.answers import Answer
from megatron_ext.publishing.card import Advice
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.size import measure

_USUAL_CONCURRENCY = 8


def draft_cost(draft: Drafter, target: TargetFiles) -> float:
    """Returns the weights that a draft's pass reads, as a share of those that the target reads for a token."""
    size = measure(target)
    return draft.weights_read() / (size.active + size.head)


def chain_table(draft: Drafter, target: TargetFiles, answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """Returns a row for each chain length that the answers were replayed at."""
    rows, cost = [], draft_cost(draft, target)
    for length in answers[0].replayed:
        counted = tally_prompts([answer.replayed[length] for answer in answers], length)
        speed_up = (counted["acceptance_length"] or 1) / (1 + draft.passes(length) * cost)
        rows.append({**counted, "estimated_speed_up": speed_up})
    return rows


def advice_for_traffic(draft: Drafter, target: TargetFiles, answers: Sequence[Answer]) -> Advice:
    """Returns the best chain for these answers to logged requests, whatever their temperatures."""
    best = max(chain_table(draft, target, answers), key=lambda row: row["estimated_speed_up"])
    return Advice(
        best["num_draft_tokens"] if best["estimated_speed_up"] > 1 else None, "estimated", "on logged requests"
    )


def advice_from(evaluation: dict[str, Any] | None, speedup: dict[str, Any] | None) -> Advice | None:
    """Returns the number of draft tokens to recommend.

    A measured speed-up wins over an estimate. Of several concurrencies, the one nearest to a usual server's counts.
    """
    if speedup:
        gaining = [choice for choice in speedup["recommended"] if choice["num_draft_tokens"]]
        if not gaining:
            return Advice(None, "measured")
        choice = min(gaining, key=lambda choice: abs(choice["concurrency"] - _USUAL_CONCURRENCY))
        return Advice(choice["num_draft_tokens"], "measured", f"with {choice['concurrency']} at a time")
    if not evaluation:
        return None
    for choice in evaluation["recommended"]:  # The first is for greedy answers.
        if choice["num_draft_tokens"]:
            return Advice(choice["num_draft_tokens"], "estimated", f"at temperature {choice['temperature']:g}")
    return Advice(None, "estimated")
