"""How `train.minutes` is shared out, and how much training a run's limits leave room for."""

import math
import time

from megatron_ext.config import Config
from megatron_ext.run.scale import Scale
from megatron_ext.run.session import Session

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


def seconds_left(session: Session) -> float:
    """Less a little for what can't be timed beforehand, such as leaving Python. The same on every rank."""
    return session.world.broadcast(time_at(session, 1 - _SPARE) - _EXIT_S - time.monotonic())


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
