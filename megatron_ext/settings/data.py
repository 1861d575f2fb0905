"""The settings that must be known before the data is tokenised: the longest row, and the fraction to hold out."""

from megatron_ext.config import Config, Filled

SHORTEST_LIMIT, LONGEST_LIMIT = 4096, 32_768
HELD_OUT = 0.05
_FEWEST_HELD_OUT = 5
"""A confidence interval needs that many prompts."""
_MOST_HELD_OUT = 0.75
"""A corpus of a few conversations may by chance have nearly all its records held out."""


def with_held_out(config: Config) -> Config:
    if config.data.eval:
        return config.fill({"data.held_out": 0.0}, "the rule: none, since data.eval is set", overrule=True)
    return config.fill_pending({"data.held_out": Filled(HELD_OUT, "the rule: one conversation in 20")})


def with_max_length(config: Config, usual_length: int) -> Config:
    """`usual_length` is the length of row that holds 99% of the corpus's tokens."""
    length = min(max(1 << (usual_length - 1).bit_length(), SHORTEST_LIMIT), LONGEST_LIMIT)
    rule = f"the rule: the power of two that holds 99% of the tokens, from {SHORTEST_LIMIT:,} to {LONGEST_LIMIT:,}"
    return config.fill_pending({"data.max_length": Filled(length, rule)})


def can_hold_out(config: Config, held_out: int, conversations: int) -> bool:
    """Returns True if a split leaves enough conversations both to evaluate on and to train on."""
    fewest = _FEWEST_HELD_OUT if config.is_open("data.held_out") else 1
    return fewest <= held_out <= _MOST_HELD_OUT * conversations


def without_held_out(config: Config) -> Config:
    return config.fill({"data.held_out": 0.0}, "the corpus, which has none to spare", overrule=True)
