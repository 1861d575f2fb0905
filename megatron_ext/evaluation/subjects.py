"""Which draft a command measures, and which it is compared with."""

import logging
from pathlib import Path

from megatron_ext.errors import UserError
from megatron_ext.methods import SHIPPED, SHIPPED_METHOD
from megatron_ext.run.drafts import draft_digest, draft_folder, published_spec, shipped_head
from megatron_ext.run.session import Session
from megatron_ext.settings.draft import with_baseline

logger = logging.getLogger(__name__)


def draft_to_measure(session: Session) -> str:
    """`eval.draft`, or else the folder's own. `draft.path` stands for the first only where nothing started from it."""
    config, own = session.config, str(session.folder.own_draft)
    if config.eval.draft:
        return config.eval.draft
    if not config.draft.path:
        is_untrained = not (session.resumed_run or session.folder.own_draft.exists())
        return SHIPPED if config.draft.method == SHIPPED_METHOD and is_untrained else own
    if not (session.folder.current.is_symlink() or _started_from_draft_path(session)):
        return config.draft.path
    logger.info("draft.path is where %s started, so %s is measured. eval.draft names another.", config.folder, own)
    return own


def resolve_baseline(session: Session, draft: str) -> Session:
    """By default it is what the user would serve otherwise: the target's own head, or the run's starting draft."""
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
    """`draft.path`, unless it is the run's own draft, or one that only an earlier release took."""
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


def _started_from_draft_path(session: Session) -> bool:
    origin = session.resumed_run and session.resumed_run.origin
    if not (origin and origin.draft):
        return False
    name = str(session.config.draft.path)
    if origin.draft in (name, str(Path(name).expanduser().absolute())):
        return True
    folder = draft_folder(session, name)
    return origin.draft_digest == session.world.by_leader(lambda _: draft_digest(folder))
