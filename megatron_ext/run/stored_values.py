"""The values that a stored run began with, so that a default or a rule can change without breaking it."""

import functools
from typing import Any

import yaml

from megatron_ext.config import DEVICE_KEYS, OPEN_KEYS, Config
from megatron_ext.errors import one_line
from megatron_ext.files import DamagedFile
from megatron_ext.run.folder import CONFIG, RunFolder
from megatron_ext.run.record import RunRecord

_LENGTH = ("train.epochs", "train.max_steps")
_OF_THE_SPEC = ("layers", "window", "intermediate_size", "fc_norm", "norm_output")


def stored_values(config: Config, resumed_run: RunRecord, folder: RunFolder) -> dict[str, Any]:
    """From the checkpoint. What it doesn't record is in `config.yaml`, or else was the plain value."""
    keys, plain = [key for key in OPEN_KEYS if key not in ("output_dir", *_LENGTH, *DEVICE_KEYS)], Config()
    values = {key: plain.get(key) for key in keys}
    values |= _in_config_yaml(folder, keys)
    values |= {key: resumed_run.settings[key] for key in keys if key in resumed_run.settings}
    values |= {f"draft.{key}": resumed_run.spec[key] for key in _OF_THE_SPEC if key in resumed_run.spec}
    size = resumed_run.spec["vocab_size"]
    values["draft.vocab_size"] = None if size == resumed_run.spec["target_vocab_size"] else size
    if config.draft.head_init == "random":  # If that is news, the run is refused for it, and not for these.
        values |= {"draft.freeze_head": False, "draft.loss_vocab_size": None}
    values["data.held_out"] = resumed_run.data.held_out
    values["data.max_length"] = resumed_run.data.max_length or values["data.max_length"]
    values["train.epochs"], values["train.minutes"] = None, resumed_run.settings.get("train.minutes")
    if all(map(config.is_open, _LENGTH)):
        values["train.max_steps"] = resumed_run.settings["train.max_steps"]
    return values


def _in_config_yaml(folder: RunFolder, keys: list[str]) -> dict[str, Any]:
    path, missing = folder / CONFIG, object()
    if not path.exists():
        return {}
    try:
        stored = yaml.safe_load(path.read_bytes())
        found = {
            key: functools.reduce(lambda part, name: part.get(name, missing), key.split("."), stored) for key in keys
        }
    except (yaml.YAMLError, AttributeError) as error:
        raise DamagedFile(f"{path} is damaged ({one_line(error)}). Restore or delete it.") from error
    return {key: value for key, value in found.items() if value is not missing}
