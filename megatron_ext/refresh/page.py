"""Writes `refresh.html`, which charts the acceptance length from one refresh to the next, and as it was served."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from megatron_ext.files import write_text
from megatron_ext.monitoring.report import TEMPLATES, Chart, Series, chart
from megatron_ext.refresh.ledger import Outcome
from megatron_ext.refresh.served import served_days
from megatron_ext.refresh.wording import describe_calls
from megatron_ext.serving.plugin.megatron_eagle_live.counters import Counts


@dataclass(frozen=True)
class ServedDay:
    """One draft's traffic on one day, over all servers."""

    date: date
    version: int | None
    counts: Counts
    gate: dict[str, Any] | None
    """The gate's `length` for that draft, and its `num_draft_tokens`."""


def write_page(path: Path, history: Sequence[Outcome]) -> None:
    plots = {f"Acceptance length on {age} traffic": _lines(history, age) for age in ("new", "old")}
    charts = [chart(title, lines, "row") for title, lines in plots.items() if any(lines.values())]
    days, unreadable = served_days(path.parent)
    served = [
        ServedDay(day, version, counts, _gate_of(version, day, history))
        for (day, version), counts in sorted(days.totals.items(), key=lambda item: (item[0][0], item[0][1] or 0))
        if counts.rounds
    ]
    page = TEMPLATES.get_template("refresh.html.jinja").render(
        name=path.absolute().parent.name,
        history=history,
        charts=charts,
        served=served,
        served_chart=served and _served_chart(served),
        unreadable=unreadable,
        describe_calls=describe_calls,
    )
    write_text(path, page)


def _lines(history: Sequence[Outcome], age: str) -> dict[str, Series]:
    judged = [(number, outcome) for number, outcome in enumerate(history, 1) if outcome[age]]

    def line(figure: str | None) -> Series:
        """Returns the series of one figure. With None, it is the figure of the draft that was served afterwards."""
        return [
            (number, one[age][figure or ("candidate" if one["outcome"] == "promoted" else "served")])
            for number, one in judged
        ]

    return {"served after": line(None), "served before": line("served"), "n-gram lookup": line("ngram")}


def _gate_of(version: int | None, day: date, history: Sequence[Outcome]) -> dict[str, Any] | None:
    """Returns the gate's latest figure for that version by the end of that day, on what was then new traffic."""
    judged = [one for one in history if one["new"] and one["served"] == version and one["date"][:10] <= str(day)]
    if not (version and judged):
        return None
    new, is_promoted = judged[-1]["new"], judged[-1]["outcome"] == "promoted"
    return {"length": new["candidate" if is_promoted else "served"], "num_draft_tokens": new["num_draft_tokens"]}


def _served_chart(served: Sequence[ServedDay]) -> Chart:
    first = served[0].date
    lines = {
        "served": [(float((day.date - first).days), day.counts.acceptance_length) for day in served],
        "the gate's": [(float((day.date - first).days), day.gate["length"]) for day in served if day.gate],
    }
    by_number = chart("Served acceptance length, by date", lines)
    dates = [(place, first + timedelta(float(label.replace(",", "")))) for place, label in by_number.x_ticks]
    return replace(by_number, x_ticks=[(place, f"{day:%b} {day.day}") for place, day in dates])
