"""How `train.minutes` is divided among the phases of a run, and how much training it leaves room for."""

import math

from megatron_ext.config import Config
from megatron_ext.settings.scale import Scale

GENERATING, EVALUATING, _CACHING = 0.5, 0.1, 0.4
"""The most of the budget that each may take."""
TRAINING = 0.8
"""What start-up, evaluation and export usually leave of it."""


def seconds_in(config: Config) -> float:
    return 60 * config.train.minutes if config.train.minutes else math.inf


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
