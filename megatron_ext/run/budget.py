"""Turns `train.minutes` into deadlines on the clock."""

import logging
import time

from megatron_ext.errors import require
from megatron_ext.run.session import Session
from megatron_ext.settings.budget import seconds_in
from megatron_ext.training.checkpoint import Checkpoint
from megatron_ext.training.pace import Pace, Spent

logger = logging.getLogger(__name__)

_SPARE, _EXIT_S = 0.02, 3.0


def time_at(session: Session, fraction: float) -> float:
    """Returns the `time.monotonic()` at which this fraction of the budget is spent."""
    return session.started + fraction * seconds_in(session.config)


def pace(session: Session, resumed: Checkpoint | None, steps_per_epoch: int, ending_s: float) -> Pace:
    """Gives training the whole budget, less what earlier calls spent and the `ending_s` that follow it."""
    config, whole = session.config.train, seconds_in(session.config)
    spent = Spent.of(resumed, whole) if resumed else Spent(0, config.most_steps(steps_per_epoch))
    # A little is kept for what can't be timed beforehand, such as leaving Python.
    end = time_at(session, 1 - _SPARE) - _EXIT_S - spent.seconds
    left = session.world.broadcast(end - ending_s - time.monotonic())
    require(
        left > 0 or resumed,
        f"train.minutes={config.minutes:g} leaves no time to train: getting ready took "
        f"{time.monotonic() - session.started:.0f} s, and the export and the evaluation need {ending_s:.0f} s. "
        "Raise it. The tokens, features and answers so far are kept.",
    )
    if left <= 0:
        logger.warning("train.minutes=%g is used up, so the run ends after at most two more steps.", config.minutes)
    elif resumed:
        logger.info("Of train.minutes=%g, %.1f are left for training.", config.minutes, left / 60)
    return Pace(session.started - spent.seconds, time.monotonic() + left, spent.most_steps)
