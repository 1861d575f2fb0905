"""Turns a checkpoint into a draft that the engines load. Needs one process, and no target."""

import logging
from pathlib import Path
from typing import Any

import torch

from megatron_ext.drafting.report import model_card
from megatron_ext.errors import UserError, require
from megatron_ext.files import write_text
from megatron_ext.methods import method_of_checkpoint
from megatron_ext.stages.drafts import draft_from
from megatron_ext.stages.session import Session
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints

logger = logging.getLogger(__name__)


def export(session: Session) -> Path:
    """Writes `output_dir/draft`, and returns it."""
    config = session.config

    def work(_: object) -> Path:
        checkpoint = _choose(Checkpoints(config.folder / "checkpoints"), config.checkpoint.path)
        folder = export_checkpoint(checkpoint, config.folder / "draft")
        write_model_card(checkpoint, folder, config.eval.num_draft_tokens, report=None)
        return folder

    return session.world.by_leader(work)


def _choose(checkpoints: Checkpoints, path: str | None) -> Checkpoint:
    if path not in (None, "best"):
        folder = Path(str(path)).expanduser()
        require((folder / "manifest.json").exists(), f"checkpoint.path={path} is no checkpoint. Name a step-N folder.")
        return Checkpoint(folder).verified()
    checkpoint = checkpoints.best() if path else checkpoints.newest()
    if checkpoint is None:
        kind = "checkpoint that was evaluated (see eval.every)" if path else "checkpoint"
        raise UserError(f"{checkpoints.folder} has no {kind}. Set output_dir to a run's folder, or checkpoint.path.")
    return checkpoint.verified() if path else checkpoint


def export_checkpoint(checkpoint: Checkpoint, folder: Path) -> Path:
    manifest, method = checkpoint.manifest, method_of_checkpoint(checkpoint.manifest)
    draft = draft_from(
        method, method.stored_spec(manifest["spec"]), checkpoint.read("vocabulary"), checkpoint.weights()
    )
    method.export(draft, folder, getattr(torch, manifest["dtype"]))
    logger.info("Exported step %d to %s. Reloaded, it decodes as it was trained.", manifest["step"], folder)
    return folder


def write_model_card(checkpoint: Checkpoint, folder: Path, count: int, report: dict[str, Any] | None) -> None:
    """Also logs how to serve the draft."""
    manifest, method = checkpoint.manifest, method_of_checkpoint(checkpoint.manifest)
    spec, about = method.stored_spec(manifest["spec"]), {**manifest["about"], "steps": manifest["step"]}
    commands = method.serve_commands(spec, about["target"], str(folder.absolute()), count)
    write_text(folder / "README.md", model_card(method, spec, about, commands, report))
    logger.info("Serve it with:\n%s", commands[0])
