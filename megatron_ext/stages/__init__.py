"""What the recipes do. A recipe runs the function of its name in the module of its name; other modules serve those."""

import importlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_ext.config import Config, stage_of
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
    # Late, so that --help and a bad setting don't wait for torch.
    from megatron_ext.stages.session import open_session

    name = stage_of(recipe)
    stage = getattr(importlib.import_module(f"{__name__}.{name}"), name)
    with open_session(config, stop) as session:
        return stage(session)
