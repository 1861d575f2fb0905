"""How `train.minutes` is shared out, and how much training a run's limits leave room for."""

import logging
import math
import time

from megatron_ext.config import Config
from megatron_ext.errors import require
from megatron_ext.run.scale import Scale
from megatron_ext.run.session import Session
from megatron_ext.training.checkpoint import Checkpoint
from megatron_ext.training.pace import Pace, Spent

logger = logging.getLogger(__name__)

GENERATING, EVALUATING, _CACHING = 0.5, 0.1, 0.4
"""The most of the budget that each may take."""
TRAINING = 0.8
"""What start-up, evaluation and export usually leave of it."""
_SPARE, _EXIT_S = 0.02, 3.0


def seconds_in(config: Config) -> float:
    return 60 * config.train.minutes if config.train.minutes else math.inf


def time_at(session: Session, fraction: float) -> float:
    """When that much of the budget is gone, by `time.monotonic()`."""
    return session.started + fraction * seconds_in(session.config)


def pace(session: Session, resumed: Checkpoint | None, steps_per_epoch: int, ending_s: float) -> Pace:
    """Gives the steps all of the budget but what earlier calls have spent, and the `ending_s` that follow them."""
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


def has_time_to_cache(config: Config, scale: Scale) -> bool:
    return scale.reading_s <= _CACHING * seconds_in(config)


def would_cache(config: Config, scale: Scale) -> bool:
    """For a run of several epochs, if the disk has room."""
    if config.features.cache != "auto":
        return config.features.cache == "always"
    return scale.devices.type == "cpu" and has_time_to_cache(config, scale)


def tokens_in_time(config: Config, scale: Scale) -> float:
    """About how many answer tokens `train.minutes` is enough for. Infinite without it."""
    seconds, epoch = TRAINING * seconds_in(config), scale.corpus.answer_tokens_an_epoch
    if would_cache(config, scale):
        return (seconds - scale.reading_s) / scale.usual_draft_s
    return seconds / (scale.usual_draft_s + scale.reading_s / epoch)
