"""The stages, one for each recipe. A recipe runs the function of its name in the module of its name."""

import importlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.config import Config
from megatron_ext.files import clear_abandoned
from megatron_ext.refresh.fast_path import failure_in_history, outcome_without_training, rollback
from megatron_ext.refresh.news import with_served_logs
from megatron_ext.run.folder import RunFolder, require_no_run_in_former_default
from megatron_ext.settings.defaults import with_method_defaults, with_refresh_defaults
from megatron_ext.settings.overriding import overridden
from megatron_ext.slurm.environment import find_placement
from megatron_ext.training.preemption import StopRequest

_COUNTED = ("generate", "cache_features", "evaluate", "measure_speedup")
"""These recipes' time is part of a draft's cost. Training counts its own, in a refresh too."""


@dataclass(frozen=True)
class Result:
    """The result of `train`."""

    draft: Path | None
    """The exported folder, or None after `train.exit_after_steps` or a dry run."""
    evaluation: dict[str, Any] | None
    """The contents of `eval.json`, or None if nothing was evaluated."""


def run(recipe: str, config: Config, stop: StopRequest | None = None) -> Any:
    """Runs a recipe's stage, and returns its result."""
    started = time.monotonic()
    config.check(recipe)
    config = with_method_defaults(config)
    if recipe == "serve":
        return importlib.import_module(f"{__name__}.serve").serve(with_refresh_defaults(config), stop)
    if recipe == "monitor":
        return importlib.import_module(f"{__name__}.monitor").monitor(with_refresh_defaults(config))
    if recipe not in ("refresh", "rollback"):
        require_no_run_in_former_default(config)
    if recipe != "refresh":
        return _run(recipe, config, stop, started)
    config = with_served_logs(with_refresh_defaults(config))
    with failure_in_history(config):
        return _run(recipe, config, stop, started)


def _run(recipe: str, config: Config, stop: StopRequest | None, started: float) -> Any:
    config.inputs(recipe)  # A missing file is named before torch is imported.
    if recipe == "rollback":
        return rollback(config)
    # Several ranks must agree on what is new, so they ask once they have met.
    if recipe == "refresh" and find_placement().size == 1 and (outcome := outcome_without_training(config)):
        return outcome
    if recipe == "prepare_data":  # It takes no GPU, whatever the job that it prepares will use.
        config = overridden(config, {"parallel.device": "cpu"})
    if "OMP_WAIT_POLICY" not in os.environ:  # By default a waiting thread spins on a core that its partner may need.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Late, so that --help and a bad setting don't wait for torch.
    from megatron_ext.run.session import open_session

    stage = getattr(importlib.import_module(f"{__name__}.{recipe}"), recipe)
    with open_session(config, stop, started) as session:
        if not config.dry_run:
            session.world.by_leader(lambda _: _clear_after_kills(config))
        if recipe in _COUNTED and not config.dry_run:
            session.count_spending(recipe)
        return stage(session)


def _clear_after_kills(config: Config) -> None:
    """Removes the temporary files of killed processes.

    Checkpoints and features are cleared by whoever holds their lock.
    """
    output, own, cache = config.generated_file, RunFolder(config.folder), config.cache_folder
    generated = [output.parent, output.with_name(f"{output.name}.parts")]
    for folder in {own.path, own.draft, own.earlier, *generated, cache, *cache.glob("*/")}:
        clear_abandoned(folder)
