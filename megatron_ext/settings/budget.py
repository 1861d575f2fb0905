"""Divides `train.minutes` among the phases of a run, and estimates how much training it leaves room for."""

import math

from megatron_ext.config import Config
from megatron_ext.settings.scale import Scale

GENERATING, EVALUATING, _CACHING = 0.5, 0.1, 0.4
"""The largest fraction of the budget that each of these phases may take."""
TRAINING = 0.8
"""The fraction of the budget that start-up, evaluation and export usually leave for training."""


def seconds_in(config: Config) -> float:
    return 60 * config.train.minutes if config.train.minutes else math.inf


def has_time_to_cache(config: Config, scale: Scale) -> bool:
    return scale.reading_s <= _CACHING * seconds_in(config)


def would_cache(config: Config, scale: Scale) -> bool:
    """Returns True if a run of several epochs would cache its features, if the disk has room."""
    if config.features.cache != "auto":
        return config.features.cache == "always"
    return scale.devices.type == "cpu" and has_time_to_cache(config, scale)


def tokens_in_time(config: Config, scale: Scale) -> float:
    """Returns about how many answer tokens `train.minutes` is enough for, or infinity if it isn't set."""
    seconds, epoch = TRAINING * seconds_in(config), scale.corpus.answer_tokens_an_epoch
    if would_cache(config, scale):
        return (seconds - scale.reading_s) / scale.usual_draft_s
    return seconds / (scale.usual_draft_s + scale.reading_s / epoch)
