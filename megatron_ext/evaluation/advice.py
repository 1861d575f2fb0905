"""Turns the estimated and the measured speed-ups into advice. A measurement replaces the estimate at its loads."""

from collections.abc import Sequence
from typing import Any

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.evaluation.answers import Answer
from megatron_ext.evaluation.estimate import Estimator, lookup_proposer
from megatron_ext.evaluation.ngram import LONGEST, SHORTEST
from megatron_ext.hardware.config import PlanConfig
from megatron_ext.publishing.advice import Advice, Free, Gain
from megatron_ext.run.session import Session

FREE_TITLES = {"ngram": "N-gram lookup", "mtp": "The target's own MTP head"}
_FREE_SETTINGS = {"ngram": {"prompt_lookup_min": SHORTEST, "prompt_lookup_max": LONGEST}, "mtp": {}}


def advice_from(evaluation: dict[str, Any] | None, speedup: dict[str, Any] | None) -> Advice | None:
    """Returns the advice that follows from `eval.json` and `speedup.json`, or None if they give no speed-up."""
    serving = (evaluation or {}).get("serving")
    estimate = estimated_advice(serving) if serving else _for_one_request(evaluation)
    if not speedup:
        return estimate
    choices = sorted(speedup["recommended"], key=lambda choice: choice["concurrency"])
    measured = [_measured(speedup, choice) for choice in choices]
    beyond = [gain for gain in (estimate.gains if estimate else ()) if _continues(gain, measured[-1])]
    if all(gain.count == measured[-1].count for gain in beyond):  # The estimate is kept only to lower the count.
        beyond = []
    concurrency = speedup.get("concurrency") or (serving or {}).get("concurrency") or PlanConfig.concurrency
    return Advice((*measured, *beyond), concurrency, estimate.free if estimate else None)


def _continues(estimated: Gain, measured: Gain) -> bool:
    """True if the estimate is for a higher load on the same kind of device, and promises no more than was measured."""
    is_modest = estimated.speed_up <= measured.speed_up and (estimated.count or 0) <= (measured.count or 0)
    return estimated.concurrency > measured.concurrency and estimated.device_type == measured.device_type and is_modest


def advice_for_traffic(session: Session, draft: Drafter, answers: Sequence[Answer]) -> Advice:
    """Returns the advice for these answers to logged requests, whatever their temperatures. Every rank calls this."""
    estimator = Estimator.of(session, answers)
    return estimated_advice(estimator.serving(estimator.proposer(draft, answers), {"ngram": lookup_proposer(answers)}))


def estimated_advice(serving: dict[str, Any]) -> Advice:
    """Returns the advice that follows from the `serving` field of an evaluation."""
    gains = {row["concurrency"]: _estimated(serving, row) for row in serving["by_load"]}
    ours = gains[serving["concurrency"]]
    rivals = [
        Free(FREE_TITLES[name], best["estimated_speed_up"], _free_settings(name, best["num_draft_tokens"]), ours)
        for name, best in serving["free"].items()
        if best["num_draft_tokens"]
    ]
    return Advice(tuple(gains.values()), ours.concurrency, max(rivals, key=lambda free: free.speed_up, default=None))


def _free_settings(name: str, count: int) -> dict[str, Any]:
    return {"method": name, "num_speculative_tokens": count, **_FREE_SETTINGS[name]}


def _estimated(serving: dict[str, Any], row: dict[str, Any]) -> Gain:
    figures = row["concurrency"], row["num_draft_tokens"], row["estimated_speed_up"]
    plain_device_s = serving["devices"] / row["plain_tokens_per_s"]
    return Gain(*figures, "estimated", serving["hardware"], serving["device_type"], plain_device_s)


def _measured(speedup: dict[str, Any], choice: dict[str, Any]) -> Gain:
    load, count = choice["concurrency"], choice["num_draft_tokens"]
    rows = {row["num_draft_tokens"]: row for row in speedup["rows"] if row["concurrency"] == load}
    plain = rows.pop(0)
    ratio = rows[count]["ratio"] if count else max(row["ratio"] for row in rows.values())
    devices, _, name = speedup["device"].partition(" x ")
    device_type = "cpu" if name == "CPU" else "cuda"
    return Gain(load, count, ratio, "measured", speedup["device"], device_type, int(devices) / plain["tokens_per_s"])


def _for_one_request(evaluation: dict[str, Any] | None) -> Advice | None:
    """Returns the advice of an evaluation that has no `serving` field, whose estimate was for an idle server."""
    greedy = [row for row in (evaluation or {}).get("by_chain_length", []) if not row["temperature"]]
    if not greedy:
        return None
    best = max(greedy, key=lambda row: row["estimated_speed_up"])
    count = best["num_draft_tokens"] if best["estimated_speed_up"] > 1 else None
    return Advice((Gain(1, count, best["estimated_speed_up"], "estimated", "a GPU"),), 1)
