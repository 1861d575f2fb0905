"""Builds the summary at the top of a report from its parts."""

from typing import Any

LONG, SHORT = "long conversations", "short conversations"
HYBRID, EXPERTS = "Qwen3.5-9B", "Qwen3-30B-A3B"
OUT_OF_TIME = "the time budget is spent"
PATHS = ("torch", "triton")
PEER_PACKAGES = {"specforge": "specforge", "speculators": "speculators", "nemo-automodel": "nemo_automodel"}
NO_GPU = "torch sees no GPU, so this ran at tiny size on the CPU, with Triton interpreted. Its times mean nothing."
_FIGURES = {  # Each is a part, its step and that step's key.
    "eagle3_tokens_per_s": ("eagle3", "train", "tokens_per_s"),
    "eagle3_launches": ("eagle3", "train", "launches"),
    "eagle3_waits": ("eagle3", "train", "waits"),
    "dspark_tokens_per_s": ("dspark", "train", "tokens_per_s"),
    "generate_tokens_per_s": ("generate", "generate", "tokens_per_s"),
    "generate_slots_in_use": ("generate", "generate", "slots_in_use"),
    "generate_answers": ("generate", "generate", "answers"),
    "evaluate_s": ("eagle3", "evaluate", "evaluating_s"),
    "hybrid_pass_ms": ("passes", HYBRID, "whole_model_ms"),
    "experts_pass_ms": ("passes", EXPERTS, "whole_model_ms"),
    "process_groups_gb": ("workload", "process groups", "gb"),
}


def summarise(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    device = _passed(parts, "device").get("device", {}).get("name")
    summary: dict[str, Any] = {"device": device, **({"note": NO_GPU} if device == "cpu" else {})}
    summary["problems"] = [problem for name, part in parts.items() for problem in _problems(name, part)]
    summary["with_defaults"] = {
        name: _passed(parts, part).get(step, {}).get(key) for name, (part, step, key) in _FIGURES.items()
    }
    both = {path: _passed(parts, path).get(f"both, {LONG}") for path in PATHS}
    summary["tokens_per_s"] = {path: step["tokens_per_s"] for path, step in both.items() if step}
    fastest = {name: min(times) for name in parts if (times := _draft_times(parts, name))}
    summary["draft_step_ms"] = fastest
    summary["times_as_fast_as_the_fastest_peer"] = _speed_up(parts, fastest)
    return summary


def _speed_up(parts: dict[str, dict[str, Any]], fastest: dict[str, float]) -> float | None:
    """Returns our speed-up, or None unless every installed peer finished: one that didn't may have been faster."""
    peers = [name for name in PEER_PACKAGES if name in parts and parts[name]["status"] != "skipped"]
    ours = [fastest[path] for path in PATHS if path in fastest]
    if not (ours and peers and all(parts[name]["status"] == "passed" and name in fastest for name in peers)):
        return None
    if any(step.get("reason") == OUT_OF_TIME for name in peers for step in parts[name]["steps"].values()):
        return None
    return round(min(fastest[name] for name in peers) / min(ours), 2)


def _passed(parts: dict[str, dict[str, Any]], name: str) -> dict[str, dict[str, Any]]:
    steps = parts.get(name, {}).get("steps", {})
    return {title: step for title, step in steps.items() if step["status"] == "passed"}


def _draft_times(parts: dict[str, dict[str, Any]], name: str) -> list[float]:
    return [step["ms"] for title, step in _passed(parts, name).items() if title.startswith(f"draft, {LONG}")]


def _problems(name: str, part: dict[str, Any]) -> list[str]:
    if part["status"] in ("passed", "skipped"):
        return []
    bad = [title for title, step in part.get("steps", {}).items() if step["status"] not in ("passed", "skipped")]
    return [f"{name}: {part['status']}" + (f" ({'; '.join(bad)})" if bad else "")]
