"""Settings for the estimates of a job's cost and of a draft's gain."""

import math
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.errors import require, require_positive
from megatron_ext.hardware.cards import CARDS, Card

_NEEDED, _OPTIONAL = {"memory_gib", "bandwidth_gb_s", "bf16_tflops"}, {"fp8_tflops"}


@dataclass
class PlanConfig:
    """The `plan` keys."""

    gpu: str | None = None
    concurrency: int = 8
    cards: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive("plan", self, "concurrency")
        known = self.known_cards()
        require(
            self.gpu is None or self.gpu.lower() in known,
            f"plan.gpu={self.gpu} is not one of {', '.join(known)}. Add yours with {_example(str(self.gpu))}.",
        )

    def known_cards(self) -> dict[str, Card]:
        """Returns the cards by name. A card in `plan.cards` replaces ours of that name."""
        own = [_card(str(name).lower(), figures) for name, figures in self.cards.items()]
        return {card.name: card for card in (*CARDS, *own)}

    def named_card(self) -> Card | None:
        return self.known_cards()[self.gpu.lower()] if self.gpu else None


def _card(name: str, figures: Any) -> Card:
    require(
        isinstance(figures, dict)
        and _NEEDED <= set(figures) <= _NEEDED | _OPTIONAL
        and all(type(figure) in (int, float) and 0 < figure < math.inf for figure in figures.values()),
        f"plan.cards.{name} needs numbers above 0, as in {_example(name)}. Leave out fp8_tflops if it has no FP8.",
    )
    return Card(name, **figures)


def _example(name: str) -> str:
    return f"'+plan.cards.{name}={{memory_gib:80,bandwidth_gb_s:3350,bf16_tflops:989,fp8_tflops:1979}}'"
