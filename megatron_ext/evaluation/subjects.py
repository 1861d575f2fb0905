"""Chooses the draft that a command measures, the baseline that it is compared with, and the answers' length."""

import logging
from pathlib import Path

from megatron_ext.errors import UserError, require
from megatron_ext.methods import SHIPPED, SHIPPED_METHOD
from megatron_ext.run.corpus import tokenised
from megatron_ext.run.data_limits import in_config_yaml
from megatron_ext.run.drafts import draft_folder, published_spec, shipped_head
from megatron_ext.run.folder import METRICS, TRAINED_PROMPTS, RunFolder
from megatron_ext.run.session import Session
from megatron_ext.settings.answers import (
    ANSWER_LENGTH,
    with_answer_length,
    with_generations_answer_length,
    with_stored_answer_length,
)
from megatron_ext.settings.draft import with_baseline

logger = logging.getLogger(__name__)


def draft_to_measure(session: Session) -> str:
    """Returns `eval.draft`, or else the run's own draft. Before any training, `draft=mtp` means the target's head."""
    config, own = session.config, session.folder.own_draft
    if config.eval.draft:
        return config.eval.draft
    is_untrained = not (session.resumed_run or own.exists())
    if config.draft.path:
        require(
            not is_untrained,
            f"{config.folder} has no draft to measure, and draft.path only says where training starts. "
            f"Set eval.draft={config.draft.path} to measure that one.",
        )
        logger.info("draft.path only says where training starts, so %s is measured. eval.draft names another.", own)
    return SHIPPED if config.draft.method == SHIPPED_METHOD and is_untrained else str(own)


def resolve_answer_length(session: Session, draft: str) -> Session:
    """Returns a session with `eval.max_new_tokens` resolved, for a command that doesn't train.

    The limit is that of the run that made the draft, or else follows from `data.train`, or else is generation's own.
    """
    config = session.config
    if ANSWER_LENGTH not in config.pending():
        return session
    run = RunFolder(draft_folder(session, draft).resolve().parent)
    if stored := session.world.by_leader(lambda _: in_config_yaml(run, [ANSWER_LENGTH]) if _is_a_run(run) else {}):
        return session.with_config(with_stored_answer_length(config, stored[ANSWER_LENGTH]))
    if config.data.train and not (config.data.eval or config.speedup.as_logged):
        corpus = tokenised(session)
        return session.with_config(with_answer_length(config, corpus.supervised[corpus.trained]))
    return session.with_config(with_generations_answer_length(config))


def _is_a_run(folder: RunFolder) -> bool:
    """Returns True if we wrote the folder. Another folder's `config.yaml` may be anything."""
    return (folder / METRICS).exists() and (folder / TRAINED_PROMPTS).exists()


def resolve_baseline(session: Session, draft: str) -> Session:
    """Returns a session with `eval.baseline` resolved.

    The default is what the user would serve otherwise: the target's own MTP head, or the run's starting draft.
    """
    config, folder = session.config, session.folder
    if draft == SHIPPED or not config.is_open("eval.baseline"):
        return session
    if head := shipped_head(session):
        advice = "" if config.draft.method == SHIPPED_METHOD else " draft=mtp tunes that head."
        logger.info("The target ships with an MTP head, so the draft is compared with it.%s", advice)
        return session.with_config(with_baseline(config, head, "the target, which has an MTP head"))
    if draft == str(folder.draft) and (start := comparable_start(session)):
        return session.with_config(with_baseline(config, start, "draft.path"))
    return session


def own_head(session: Session, draft: str) -> str | None:
    """Returns the name of the target's own MTP head, if it is to be shown beside `draft`.

    The baseline must be resolved. If it is then empty, the target has no head, or the user wants no comparison.
    """
    baseline = session.config.eval.baseline
    if draft == SHIPPED or not baseline:
        return None
    return SHIPPED if baseline == SHIPPED else shipped_head(session)


def comparable_start(session: Session) -> str | None:
    """Returns `draft.path`, unless it is the run's own draft, or one that only an earlier release accepted."""
    start = session.config.draft.path
    if not start or Path(start).expanduser().resolve() == session.folder.draft.resolve():
        return None
    try:
        published_spec(session, start)
    except UserError as error:
        if not session.resumed_run:
            raise
        logger.warning("The run is not compared with its starting draft: %s", error)
        return None
    return start
