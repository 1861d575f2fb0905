"""The common GPUs, with the figures of their makers' data sheets."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

USABLE = 0.97
"""The fraction of a card's memory that is left once the driver and a process's context have theirs."""


@dataclass(frozen=True)
class Card:
    """One GPU's peak figures. The arithmetic is dense, which is half of what a data sheet gives "with sparsity"."""

    name: str
    memory_gib: float
    bandwidth_gb_s: float
    bf16_tflops: float
    fp8_tflops: float | None = None

    @property
    def usable_bytes(self) -> int:
        return round(USABLE * self.memory_gib * 2**30)


CARDS = (
    # The A10, L4 and L40S give a sixteenth of their memory to error correction.
    Card("a10", 22.5, 600, 125),
    Card("a100-40gb", 40, 1555, 312),
    Card("a100", 80, 2039, 312),
    Card("l4", 22.5, 300, 121, 242),
    Card("l40s", 45, 864, 362, 733),
    Card("h100-pcie", 80, 2000, 756, 1513),
    Card("h100-nvl", 94, 3900, 835, 1670),
    Card("h100", 80, 3350, 989, 1979),
    Card("h200-nvl", 141, 4800, 835, 1670),
    Card("h200", 141, 4800, 989, 1979),
    Card("b200", 180, 7700, 2250, 4500),
    Card("rtx-4090", 24, 1008, 165, 330),
    Card("rtx-5090", 32, 1792, 209, 419),
)


def recognise(device_name: str, cards: Iterable[Card]) -> Card | None:
    """Returns the card that CUDA calls `device_name`, as in "NVIDIA A100-SXM4-40GB".

    Every word of the card's name must be in the device's, and the card with the most words wins.
    """
    matches = [card for card in cards if _words(card.name) <= _words(device_name)]
    return max(matches, key=lambda card: len(_words(card.name)), default=None)


def _words(name: str) -> set[str]:
    return set(re.split(r"[\s_-]+", name.lower()))
