"""What the recipes do. A recipe runs the function of its name in the module of its name; other modules serve those."""

import importlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_ext.config import Config, stage_of
from megatron_ext.files import clear_abandoned
from megatron_ext.training.preemption import StopRequest


@dataclass(frozen=True)
class Result:
    """What `train` leaves."""

    draft: Path | None
    """The exported folder, or None after `train.exit_after_steps` or a dry run."""
    evaluation: dict[str, Any] | None
    """As in `eval.json`."""


def run(recipe: str, config: Config, stop: StopRequest | None = None) -> Any:
    """Runs a recipe's stage, and returns its result."""
    config.check(recipe)
    config.require_data_files(recipe)
    if recipe == "prepare_data":  # It takes no GPU, whatever the job that it prepares will use.
        config = replace(config, parallel=replace(config.parallel, device="cpu"))
    if "OMP_WAIT_POLICY" not in os.environ:  # By default a waiting thread spins on a core that its partner may need.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Late, so that --help and a bad setting don't wait for torch.
    from megatron_ext.stages.session import open_session

    name = stage_of(recipe)
    stage = getattr(importlib.import_module(f"{__name__}.{name}"), name)
    with open_session(config, stop) as session:
        if not config.dry_run:
            session.world.by_leader(lambda _: _clear_after_kills(config))
        if config.engine.python and not config.dry_run and name not in ("export", "preflight", "prepare_data"):
            session.engines.check(name not in ("generate", "measure_speedup") and not config.features.server)
        return stage(session)


def _clear_after_kills(config: Config) -> None:
    """Checkpoints and features are cleared by whoever holds their lock."""
    output = config.generated_file
    folders = {config.folder, config.cache_folder, output.parent, output.with_name(f"{output.name}.parts")}
    for folder in {*folders, config.folder / "draft", config.folder / "earlier", *config.cache_folder.glob("*/")}:
        clear_abandoned(folder)
