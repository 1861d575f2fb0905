"""The refresh operations that need no torch, and so finish at once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_ext.config import Config
from megatron_ext.errors import Interrupted, UserError, require
from megatron_ext.locks import locked
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.ledger import Outcome
from megatron_ext.refresh.steps import Step, next_step, nothing_new
from megatron_ext.refresh.wording import describe_outcome
from megatron_ext.settings.defaults import with_refresh_defaults
from megatron_ext.slurm.environment import find_placement

logger = logging.getLogger(__name__)


def outcome_without_training(config: Config) -> Outcome | None:
    """Returns the outcome if no training is needed, or None if there is work to do.

    Refuses if another refresh is running.
    """
    if config.dry_run:  # Opening the home may change it.
        return None
    home = Home(config.folder)
    with locked(home.lock):
        ledger, outcome = home.open()
        if outcome is None and next_step(config, home, ledger) is Step.NOTHING:
            outcome = nothing_new(home)
            home.warn_if_stale(ledger)
    if outcome:
        logger.info("%s", describe_outcome(outcome))
    return outcome


@contextmanager
def failure_in_history(config: Config) -> Iterator[None]:
    """Records any failure of a refresh in its home's history.

    The error's text is left out, since it may quote a record.
    """
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        home = Home(config.folder)
        if home.ledger.exists() and find_placement().rank == 0 and not config.dry_run:
            kind = "an error" if isinstance(error, UserError) else f"an error of type {type(error).__name__}"
            try:
                with locked(home.lock):
                    home.note_failure(f"it ended with {kind}, which its log gives in full")
            except (UserError, OSError) as obstacle:
                if str(obstacle) != str(error):
                    logger.warning("The failure could not be entered in the history: %s", obstacle)
        raise


def rollback(config: Config) -> Outcome:
    home = Home(with_refresh_defaults(config).folder)
    require(
        home.ledger.exists(), f"output_dir={home.path} is not the home of a refresh. Name the one that has current."
    )
    with locked(home.lock):
        outcome = home.roll_back(home.open()[0])
    logger.info("%s", describe_outcome(outcome))
    return outcome
