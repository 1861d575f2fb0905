"""Chooses the draft that a command measures, and the baseline that it is compared with."""

import logging
from pathlib import Path

from megatron_ext.errors import UserError, require
from megatron_ext.methods import SHIPPED, SHIPPED_METHOD
from megatron_ext.run.drafts import published_spec, shipped_head
from megatron_ext.run.session import Session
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
