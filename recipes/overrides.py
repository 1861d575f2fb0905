"""Turns Hydra overrides into a typed `Config`, or into a one-line error that says what is wrong."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from megatron_ext.recipes.user_configs import UserConfigs, text_keys
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_ext.config import OPEN_KEYS, Config
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.settings.defaults import with_method_defaults

CONF = Path(str(files("megatron_ext.conf")))
_DEEPEST = 20
_SCHEMA, _PARSER = OmegaConf.structured(Config), OverridesParser.create()
_WITH_OPEN_KEYS = OmegaConf.merge(_SCHEMA)
for _key in OPEN_KEYS:  # Those that are still missing after composing were left open.
    OmegaConf.update(_WITH_OPEN_KEYS, _key, MISSING)
ConfigStore.instance().store("schema", _WITH_OPEN_KEYS)
Plugins.instance().register(UserConfigs)


def load_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """Composes the config as a recipe's command line does. `config_dir` holds groups of your own."""
    overrides = [_parsable(override) for override in overrides]
    if config_dir is not None:
        require(Path(config_dir).is_dir(), f"--config-dir {config_dir} is not a folder.")
        overrides.append(f"hydra.searchpath=[{_quoted(f'{UserConfigs.scheme()}://{Path(config_dir).resolve()}')}]")
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            composed = compose("config", overrides)
        # Merging into the schema again refuses what `+key=value` added to it.
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(_SCHEMA, OmegaConf.to_container(composed))))
        for key in set(OPEN_KEYS) - OmegaConf.missing_keys(composed):
            del config.filled[key]
        return with_method_defaults(config)
    except RecursionError as error:
        raise UserError("A setting nests too deep, or holds itself. Flatten it.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from error


def expand_sweep(overrides: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Returns the overrides that all runs of a multirun share, as they were typed, and each run's own."""
    parsed = _PARSER.parse_overrides([_parsable(override) for override in overrides])
    shared = [typed for typed, override in zip(overrides, parsed, strict=True) if not override.is_sweep_override()]
    sweeps = [override for override in parsed if override.is_sweep_override()]
    require(all(sweep.is_discrete_sweep() for sweep in sweeps), "A sweep needs a list of values, as in key=a,b.")
    return shared, BasicSweeper.split_arguments(sweeps, max_batch_size=None)[0]


def settings(values: dict[str, Any] | None = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every key, with its default."""
    for key, value in (with_method_defaults(Config()).as_dict() if values is None else values).items():
        if isinstance(value, dict) and value:
            yield from settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def literal(key: str, value: str) -> str:
    """Returns an override that sets `key` to exactly this text."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return f"{key}={_quoted(escaped)}"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parsable(override: str) -> str:
    """Quotes a value for Hydra if it needs that.

    Its grammar has no bare form for a path such as `données (1).jsonl`.
    """
    key, equals, value = override.partition("=")
    require(equals or key.startswith("~"), f"{override!r} is not an override. Write key=value; --help lists the keys.")
    depths = itertools.accumulate((char in "[{") - (char in "]}") for char in value)
    require(max(depths, default=0) <= _DEEPEST, f"{key[:80]} nests more than {_DEEPEST} levels deep. Flatten it.")
    try:
        (parsed,) = _PARSER.parse_overrides([override])
    except OverrideParseException as error:
        if value.startswith(("[", "{", "'", '"')) or not re.fullmatch(r"\+{0,2}[\w.]+", key, re.ASCII):
            raise UserError(
                f"{override!r} can't be parsed. Close its brackets, and quote text as in key='a b'."
            ) from error
        return literal(key, value)
    # A folder or an account called 1e3 must not become 1000.0.
    number = not parsed.is_sweep_override() and isinstance(parsed.value(), int | float)
    return literal(key, value) if number and key_of(override) in text_keys() else override


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException):
        return f"There is no config {error.missing_cfg_file}. Choose from: {', '.join(error.options or ['none'])}."
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    text, key = one_line(cause).partition(" full_key:")[0], getattr(cause, "full_key", None)
    if "Ambiguous value" in text:
        argument = re.findall(r"for argument '(.*?)' 1\.", text)[0]
        return f"{argument} has a comma. Write a list as [a,b], quote text as key='a,b', or sweep with submit -m."
    if "Key 'experiment' not in" in text and text.startswith("In "):
        return f"{text.partition(':')[0]}: an experiment's file needs the line `# @package _global_` at its top."
    unknown = re.match(r"Could not override '(.*?)'", one_line(error))
    if unknown or re.match(r"Key '.*' (is )?not in", text):
        key = unknown[1] if unknown else key
        if str(key).startswith(("slurm.options.", "data.template_args.", "data.fields.", "plan.cards.")):
            return f"{key} is a new entry, so write it with a plus: +{key}=..."
        near = difflib.get_close_matches(str(key), [name for name, _ in settings()], n=1)
        return f"{key} is not a setting. " + (f"Did you mean {near[0]}?" if near else "--help lists them.")
    return f"{key}: {text}" if key else text
