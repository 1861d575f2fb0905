"""Writes `refresh.html`, which charts the acceptance length from one refresh to the next."""

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.files import write_text
from megatron_ext.monitoring.report import TEMPLATES, Series, chart
from megatron_ext.refresh.ledger import Outcome
from megatron_ext.refresh.wording import describe_calls


def write_page(path: Path, history: Sequence[Outcome]) -> None:
    plots = {f"Acceptance length on {age} traffic": _lines(history, age) for age in ("new", "old")}
    page = TEMPLATES.get_template("refresh.html.jinja").render(
        name=path.absolute().parent.name,
        history=history,
        charts=[chart(title, lines) for title, lines in plots.items() if any(lines.values())],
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
