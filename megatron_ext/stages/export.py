"""Turns a checkpoint into a draft that the engines load. Needs one process, and no target."""

import logging
from pathlib import Path
from typing import Any

import torch

from megatron_ext.eagle3.draft import Draft
from megatron_ext.eagle3.export import export_draft
from megatron_ext.eagle3.spec import DraftSpec
from megatron_ext.eagle3.verdict import model_card, vllm_command
from megatron_ext.errors import UserError, require
from megatron_ext.files import write_text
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


def draft_from(spec: DraftSpec, vocabulary: torch.Tensor, weights: dict[str, torch.Tensor]) -> Draft:
    """`weights` has the names that they have in the `Objective`."""
    return Draft.from_weights(spec, vocabulary, {name.removeprefix("draft."): w for name, w in weights.items()})


def export_checkpoint(checkpoint: Checkpoint, folder: Path) -> Path:
    manifest = checkpoint.manifest
    draft = draft_from(DraftSpec(**manifest["spec"]), checkpoint.read("vocabulary"), checkpoint.weights())
    export_draft(draft, folder, getattr(torch, manifest["dtype"]))
    logger.info("Exported step %d to %s. Reloaded, it decodes as it was trained.", manifest["step"], folder)
    return folder


def write_model_card(checkpoint: Checkpoint, folder: Path, count: int, report: dict[str, Any] | None) -> None:
    """Writes the model card, and says how to serve the draft."""
    manifest, path = checkpoint.manifest, str(folder.absolute())
    about = {**manifest["about"], "steps": manifest["step"]}
    write_text(folder / "README.md", model_card(DraftSpec(**manifest["spec"]), about, path, count, report))
    logger.info("Serve it with:\n%s", vllm_command(about["target"], path, count))
