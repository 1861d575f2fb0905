"""Renders a run's report as one HTML page, with no scripts or external resources."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
_MOST_POINTS = 400
_SECTIONS = ("data", "target", "draft", "optimizer", "waiting")

Series = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """One plot in the report. Positions are fractions of its width and height, from its lower left corner."""

    title: str
    lines: dict[str, Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render_report(
    name: str,
    rows: Sequence[dict[str, Any]],
    evaluation: dict[str, Any] | None,
    speedup: dict[str, Any] | None,
    caveats: Callable[[dict[str, Any]], str],
    serving: Sequence[str] = (),
) -> str:
    """Returns the report's HTML. `rows` come from `metrics.jsonl`, and `caveats` describes a measurement's prompts."""
    return TEMPLATES.get_template("report.html.jinja").render(
        name=name,
        caveats=caveats,
        serving=serving,
        last=rows[-1] if rows else None,
        evaluation=evaluation,
        charts=[chart(title, lines) for title, lines in _plots(rows, evaluation).items() if any(lines.values())],
        speedup=speedup,
        speedup_chart=speedup and chart("Speed-up, by draft tokens", _ratios(speedup["rows"])),
        ranks=_rank_times(rows),
    )


def _plots(rows: Sequence[dict[str, Any]], evaluation: dict[str, Any] | None) -> dict[str, dict[str, Series]]:
    def series(key: str) -> Series:
        return [(row["step"], row[key]) for row in rows if row.get(key) is not None]

    by_depth: dict[str, Series] = {}
    for step, accuracies in ((row["step"], row.get("accuracy", [])) for row in rows):
        for depth, accuracy in enumerate(accuracies):
            if accuracy is not None:
                by_depth.setdefault(f"depth {depth}", []).append((step, accuracy))
    count = evaluation["num_draft_tokens"] if evaluation else next((n for _, n in series("eval_num_draft_tokens")), 0)
    has_seen = any(seen for _, seen in series("eval_seen_included")) or (evaluation or {}).get("seen_included")
    memorised = ", on prompts that were trained on" if has_seen else ""
    final = (
        [(rows[-1]["step"], evaluation["acceptance_length"])] if rows and evaluation and evaluation["rounds"] else []
    )
    return {
        "Loss": {"loss": series("loss")},
        "Accuracy by depth": by_depth,
        f"Acceptance length, {count} draft tokens{memorised}": {
            "in training": series("eval_acceptance_length"),
            "exported": final,
        },
        "Learning rate": {"rate": series("lr")},
        "Gradient norm": {"norm": series("grad_norm")},
        "Parameter norm": {"norm": series("param_norm")},
        "Tokens per second": {"all": series("all_tokens_per_s"), "supervised": series("tokens_per_s")},
        "TFLOP/s per device": {"TFLOP/s": series("tflops")},
    }


def _ratios(rows: Sequence[dict[str, Any]]) -> dict[str, Series]:
    lines: dict[str, Series] = {}
    for row in rows:
        lines.setdefault(f"{row['concurrency']} at a time", []).append((row["num_draft_tokens"], row["ratio"]))
    return lines


def chart(title: str, lines: dict[str, Series]) -> Chart:
    lines = {name: points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1] for name, points in lines.items() if points}
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(*xs, 4)), _ticks(min(ys), max(ys))

    def place(value: float, ticks: list[float]) -> float:
        return (value - ticks[0]) / (ticks[-1] - ticks[0])

    return Chart(
        title,
        {name: [(place(x, x_ticks), place(y, y_ticks)) for x, y in points] for name, points in lines.items()},
        *([(place(tick, ticks), f"{tick:,.6g}") for tick in ticks] for ticks in (x_ticks, y_ticks)),
    )


def _ticks(low: float, high: float) -> list[float]:
    """Returns round tick values that enclose the range."""
    margin = max(abs(high) * 1e-3, 1e-12) if high - low < abs(high) * 1e-3 + 1e-12 else 0
    low, high = low - margin, high + margin
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _rank_times(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    ranks: dict[int, dict[str, Any]] = {}
    for row in rows:
        for number, rank in enumerate(row["ranks"]):
            total = ranks.setdefault(number, {"seconds": dict.fromkeys(_SECTIONS, 0.0), "cause": None})
            total["host"] = rank["host"]
            for section in _SECTIONS:
                total["seconds"][section] += rank.get(section, 0.0)
        for straggler in row["stragglers"]:
            ranks[straggler["rank"]]["cause"] = straggler["cause"]
    return list(ranks.values())
