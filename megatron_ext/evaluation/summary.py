"""Gathers what `report.html` opens with: whether to serve the draft, what it gains, and what it cost."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Self

from megatron_ext.evaluation.advice import FREE_TITLES
from megatron_ext.publishing.advice import Advice, Gain
from megatron_ext.publishing.card import ModelCard

_LARGE_NUMBERS = {"trillion": 1e12, "billion": 1e9, "million": 1e6}


@dataclass(frozen=True)
class Summary:
    """The top of the page."""

    advice: Advice | None
    is_recommended: bool
    reasons: list[str]
    lines: list[str]
    """The card's caveats and launch commands."""
    cost: list[str]
    free_titles: ClassVar[dict[str, str]] = FREE_TITLES

    @classmethod
    def of(cls, card: ModelCard | None, advice: Advice | None, hours: dict[str, Counter[str]]) -> Self:
        """`advice` is used only for a draft that has no card."""
        advice = card.advice if card else advice
        if not any("train" in by_recipe for by_recipe in hours.values()):
            hours = {}  # The draft was trained elsewhere, or before hours were counted.
        is_recommended = card.is_recommended if card else bool(advice and advice.recommends)
        reasons = card.reasons() if card else advice.sentences() if advice else []
        payback = _payback(hours, advice.gain) if advice and is_recommended else []
        return cls(advice, is_recommended, reasons, card.serving() if card else [], [*_spent(hours), *payback])

    @property
    def command(self) -> str | None:
        """The first engine's launch command."""
        return next((line for line in self.lines if not line.startswith("#")), None)

    @property
    def caveats(self) -> list[str]:
        return self.lines[: self.lines.index(self.command)] if self.command else self.lines

    @property
    def other_engines(self) -> list[str]:
        return self.lines[len(self.caveats) + 1 :]


def _spent(hours: dict[str, Counter[str]]) -> list[str]:
    sentences = []
    for device_type, by_recipe in hours.items():
        parts = ", ".join(f"{recipe} {_rounded(spent)}" for recipe, spent in by_recipe.most_common())
        unit = "GPU-hours" if device_type == "cuda" else "hours on a CPU"
        total = f"This run's commands took {_rounded(by_recipe.total())} {unit}"
        sentences.append(f"{total} ({parts})." if len(by_recipe) > 1 else f"{total}.")
    return sentences


def _payback(hours: dict[str, Counter[str]], gain: Gain) -> list[str]:
    """Returns a sentence on when the hours are won back, if they were spent on the kind of device that will serve."""
    if gain.device_type not in hours or not gain.saved_device_s:
        return []
    tokens = 3600 * hours[gain.device_type].total() / gain.saved_device_s
    name, unit = next(((name, unit) for name, unit in _LARGE_NUMBERS.items() if tokens >= unit), ("", 1))
    count = f"{_rounded(tokens / unit)} {name}".strip()
    return [f"They are won back after about {count} served answer tokens, {gain.conditions}."]


def _rounded(value: float) -> str:
    """Returns two significant digits, with no exponent."""
    return f"{float(f'{value:.2g}'):,f}".rstrip("0").rstrip(".")
