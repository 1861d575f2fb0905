"""Renders a run's report as one HTML page, with no scripts or external resources."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from megatron_ext.monitoring.curve import more_data, more_steps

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
    x_label: str

    @property
    def has_a_curve(self) -> bool:
        """True if some line has points at several values of x. A page leaves out any other chart."""
        return any(len(dict(points)) > 1 for points in self.lines.values())


def render_report(
    name: str,
    rows: Sequence[dict[str, Any]],
    evaluation: dict[str, Any] | None,
    speedup: dict[str, Any] | None,
    caveats: Callable[[dict[str, Any]], str],
    summary: Any,
) -> str:
    """Returns the report's HTML. `rows` come from `metrics.jsonl`, and `caveats` describes a measurement's prompts.

    `summary` is the evaluation's `Summary`, which the page opens with.
    """
    charts = [chart(title, lines, "step") for title, lines in _plots(rows, evaluation).items() if any(lines.values())]
    return TEMPLATES.get_template("report.html.jinja").render(
        name=name,
        caveats=caveats,
        summary=summary,
        next_steps=[more_data(rows), more_steps(rows)] if rows else [],
        last=rows[-1] if rows else None,
        evaluation=evaluation,
        charts=[one for one in charts if one.has_a_curve],
        speedup=speedup,
        speedup_chart=speedup and chart("Speed-up", _ratios(speedup["rows"]), "draft tokens"),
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
        f"Acceptance length, {count} draft tokens{memorised}": {
            "in training": series("eval_acceptance_length"),
            "exported": final,
        },
        "Accuracy by depth": by_depth,
        "Loss": {"loss": series("loss")},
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


def chart(title: str, lines: dict[str, Series], x_label: str = "") -> Chart:
    lines = {name: points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1] for name, points in lines.items() if points}
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(*xs, 4)), _ticks(min(ys), max(ys))

    def place(value: float, ticks: list[float]) -> float:
        return (value - ticks[0]) / (ticks[-1] - ticks[0])

    return Chart(
        title,
        {name: [(place(x, x_ticks), place(y, y_ticks)) for x, y in points] for name, points in lines.items()},
        [(place(tick, x_ticks), _label(tick)) for tick in x_ticks],
        [(place(tick, y_ticks), _label(tick)) for tick in y_ticks],
        x_label,
    )


def _label(tick: float) -> str:
    return f"{tick:,.0f}" if 1e5 <= abs(tick) < 1e12 else f"{tick:,.6g}"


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
