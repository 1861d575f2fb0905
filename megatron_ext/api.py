"""The Python API. See docs/api.md.

Everything here keeps working in later releases. The other modules are the recipes' insides.
"""

from pathlib import Path
from typing import Any

from megatron_ext.config import Config
from megatron_ext.errors import Interrupted, UserError
from megatron_ext.monitoring.statistics import Statistics, l2_norm, parameter_statistics
from megatron_ext.monitoring.straggler import Report, StragglerDetector
from megatron_ext.recipes.overrides import load_config
from megatron_ext.stages import Result, run

__all__ = [
    "Config",
    "Interrupted",
    "Report",
    "Result",
    "Statistics",
    "StragglerDetector",
    "UserError",
    "cache_features",
    "evaluate",
    "export",
    "generate",
    "l2_norm",
    "load_config",
    "measure_speedup",
    "monitor",
    "parameter_statistics",
    "prepare_data",
    "refresh",
    "rollback",
    "train",
]


def train(config: Config) -> Result:
    """Trains, exports and evaluates, as the `train` recipe does. Under a launcher, call it on every rank."""
    return run("train", config)


def refresh(config: Config) -> dict[str, Any]:
    """Trains `output_dir/current` on what is new in the logs. Returns the entry that it adds to the history."""
    return run("refresh", config)


def rollback(config: Config) -> dict[str, Any]:
    """Points `output_dir/current` at the version that it came from, and returns that entry of the history."""
    return run("rollback", config)


def monitor(config: Config) -> dict[str, Any]:
    """Holds `monitor.server` against the card of `output_dir/current`. Returns the `outcome` and its figures."""
    return run("monitor", config)


def generate(config: Config) -> Path:
    """Has the target write conversations, and returns their file."""
    return run("generate", config)


def prepare_data(config: Config) -> Path:
    """Tokenises with no weights, logs the summary, and returns the file of sample rows."""
    return run("prepare_data", config)


def cache_features(config: Config) -> Path:
    """Stores the target's features, and returns their folder."""
    return run("cache_features", config)


def evaluate(config: Config) -> dict[str, Any]:
    """Measures `eval.draft`, and returns what it writes to `eval.json`."""
    return run("evaluate", config)


def measure_speedup(config: Config) -> dict[str, Any]:
    """Times vLLM with and without `eval.draft`, and returns what it writes to `speedup.json`."""
    return run("measure_speedup", config)


def export(config: Config) -> Path:
    """Exports a checkpoint, and returns the draft's folder."""
    return run("export", config)
