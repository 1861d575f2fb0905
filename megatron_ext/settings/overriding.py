"""Derives the config of another job from the user's."""

from copy import deepcopy
from typing import Any

from megatron_ext.config import Config


def overridden(config: Config, values: dict[str, Any]) -> Config:
    """Returns a copy in which these keys have these values, as if the user had set them."""
    config = deepcopy(config)
    for key, value in values.items():
        setattr(*config.place_of(key), value)
    return config
