"""The rule for the length of the evaluation's answers, so that a draft is judged on whole answers."""

import math

import numpy as np

from megatron_ext.config import Config, Filled
from megatron_ext.evaluation.config import SHORT_ANSWER

ANSWER_LENGTH = "eval.max_new_tokens"
_WHOLE = 0.95
"""The share of the corpus's answers that fit within the limit."""
_UNIT = 64


def with_answer_length(config: Config, answers: np.ndarray) -> Config:
    """Fills the limit from `answers`, which has the answer tokens of each of the corpus's rows."""
    usual = _UNIT * math.ceil(np.quantile(answers, _WHOLE, method="inverted_cdf") / _UNIT)
    wording = f"the rule: room for {_WHOLE:.0%} of the corpus's answers, and at least {SHORT_ANSWER}"
    return config.fill_pending({ANSWER_LENGTH: Filled(max(usual, SHORT_ANSWER), wording)})


def with_stored_answer_length(config: Config, limit: int) -> Config:
    return config.fill({ANSWER_LENGTH: limit}, "the draft's run")


def with_generations_answer_length(config: Config) -> Config:
    return config.fill({ANSWER_LENGTH: config.generate.max_new_tokens}, "generate.max_new_tokens")
