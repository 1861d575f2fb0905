"""Settles what must be known before the data is tokenised: a stored run's values, the length and what is held out."""

import logging

from megatron_ext.config import Filled
from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.corpus.lengths import RowSize, length_that_holds
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.parallel.world import Poll
from megatron_ext.run.session import Session
from megatron_ext.run.stored_values import stored_values

logger = logging.getLogger(__name__)

_SHORTEST_LIMIT, LONGEST_LIMIT = 4096, 32_768
HELD_OUT = 0.05
_FEWEST_HELD_OUT = 5
"""An interval needs that many prompts."""
_MOST_HELD_OUT = 0.75
"""A corpus of a few conversations may by chance have nearly all its records held out."""


def resolve_data(session: Session) -> None:
    """Calling it again changes nothing."""
    config, resumed_run = session.config, session.resumed_run
    if resumed_run and resumed_run.method == config.draft.method:
        stored = session.world.by_leader(lambda _: stored_values(config, resumed_run, session.folder))
        session.config = config.fill(stored, "the run's checkpoint")
        return
    if config.data.eval:
        config = config.fill({"data.held_out": 0.0}, "the rule: none, since data.eval is set", overrule=True)
    config = config.fill_pending({"data.held_out": Filled(HELD_OUT, "the rule: one conversation in 20")})
    if "data.max_length" in config.pending():
        rule = f"the rule: the power of two that holds 99% of the tokens, from {_SHORTEST_LIMIT:,} to {LONGEST_LIMIT:,}"
        config = config.fill_pending({"data.max_length": Filled(_length_for_the_data(session), rule)})
    session.config = config


def stop_holding_out_if_too_few(session: Session, manifest: Manifest) -> bool:
    """Returns whether it did. The data must then be tokenised again."""
    config = session.config
    if not config.data.held_out or session.resumed_run:
        return False
    fewest = _FEWEST_HELD_OUT if config.is_open("data.held_out") else 1
    kept = manifest.records - sum(manifest.dropped.values())
    if fewest <= manifest.held_out <= _MOST_HELD_OUT * kept:
        return False
    why = f"The corpus is too small to hold conversations out: {manifest.held_out} of {kept:,} would be"
    logger.warning("%s. So all are trained on, and the draft is not evaluated. Set data.eval to other prompts.", why)
    session.config = config.fill({"data.held_out": 0.0}, "the corpus, which has none to spare", overrule=True)
    return True


def _length_for_the_data(session: Session) -> int:
    config, chat = session.config, session.chat
    if chat.context_length <= _SHORTEST_LIMIT:
        return _SHORTEST_LIMIT

    def once_answered(conversation: Conversation) -> list[RowSize]:
        prompt, answer = len(chat.prompt(conversation, last=True)), config.generate.max_new_tokens
        return [RowSize(prompt + answer, answer)] if prompt < min(LONGEST_LIMIT, chat.context_length) else []

    def as_it_is(conversation: Conversation) -> list[RowSize]:
        rows = chat.encode(conversation, LONGEST_LIMIT).examples
        return [RowSize(len(row.tokens), int(row.mask.sum())) for row in rows]

    def usual_length(poll: Poll) -> int:
        kinds = [(config.prompt_sources(), once_answered), (config.answered_sources(), as_it_is)]
        return max(length_that_holds(0.99, sources, config.data, measure, poll) for sources, measure in kinds)

    usual = session.world.by_leader(usual_length)
    return min(max(1 << (usual - 1).bit_length(), _SHORTEST_LIMIT), LONGEST_LIMIT)
