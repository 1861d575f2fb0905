"""Settings for measuring a draft's acceptance length."""

from dataclasses import dataclass, field

from megatron_ext.drafting.config import LONGEST_CHAIN, USUAL_DEPTH
from megatron_ext.errors import require, require_at_least, require_at_most, require_positive
from megatron_ext.sections import Section

USUAL_DRAFT_TOKENS = 3
SHORT_ANSWER = 128
"""The rule allows every answer this many tokens, and a prompt that leaves room for fewer is not evaluated."""


@dataclass
class EvalConfig(Section):
    """The `eval` keys."""

    num_draft_tokens: int | None = None
    max_new_tokens: int = SHORT_ANSWER
    max_prompts: int | None = 256
    batch_size: int | None = None
    every: int | None = 1000
    temperatures: list[float] = field(default_factory=list)
    longest_chain: int | None = None
    draft: str | None = None
    baseline: str | None = None
    by_file: bool = False
    seen: bool = False
    sample: bool = False

    def __post_init__(self) -> None:
        require_positive("eval", self, "num_draft_tokens", "max_prompts", "batch_size", "every", "longest_chain")
        require_at_least(2, "eval", self, "max_new_tokens")
        require_at_most(LONGEST_CHAIN, "eval", self, "num_draft_tokens", "longest_chain")
        require(
            all(isinstance(value, float | int) and 0 <= value < 100 for value in self.temperatures),
            f"eval.temperatures={self.temperatures} must list numbers from 0 up.",
        )

    @property
    def guesses(self) -> int:
        """The number of draft tokens to evaluate: `num_draft_tokens`, or the usual number until that is resolved."""
        return self.num_draft_tokens or USUAL_DRAFT_TOKENS

    @property
    def all_temperatures(self) -> list[float]:
        return list(dict.fromkeys([0.0, *self.temperatures]))

    @property
    def chain_lengths(self) -> range:
        """The numbers of draft tokens that the evaluation's table has a row for."""
        return range(1, max(self.longest_chain or USUAL_DEPTH, self.guesses) + 1)
