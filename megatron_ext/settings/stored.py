"""The values that a stored run began with, so that a default or a rule can change without breaking it."""

from typing import Any

from megatron_ext.config import DEVICE_KEYS, OPEN_KEYS, Config

_LENGTH = ("train.epochs", "train.max_steps")
_OF_THE_SPEC = ("layers", "window", "intermediate_size", "fc_norm", "norm_output")
STORED_KEYS = [key for key in OPEN_KEYS if key not in ("output_dir", *_LENGTH, *DEVICE_KEYS)]


def with_stored_values(config: Config, settings: dict[str, Any], spec: dict[str, Any]) -> Config:
    """Fills the open keys from a resumed run's recorded `settings` and from its draft's `spec`."""
    plain = Config()
    values = {key: settings.get(key, plain.get(key)) for key in STORED_KEYS}
    values |= {f"draft.{key}": spec[key] for key in _OF_THE_SPEC if key in spec}
    values["draft.vocab_size"] = None if spec["vocab_size"] == spec["target_vocab_size"] else spec["vocab_size"]
    if config.draft.head_init == "random":  # If the user changed that, the run is refused for it, and not for these.
        values |= {"draft.freeze_head": False, "draft.loss_vocab_size": None}
    values["train.epochs"], values["train.minutes"] = None, settings.get("train.minutes")
    if all(map(config.is_open, _LENGTH)):
        values["train.max_steps"] = settings["train.max_steps"]
    return config.fill(values, "the run's checkpoint")
