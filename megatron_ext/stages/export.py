"""Turns a checkpoint into a draft that the engines load. Needs one process, and no target."""

import logging
from pathlib import Path
from typing import Any

import torch

from megatron_ext.drafting.card import ModelCard
from megatron_ext.drafting.hub import push, require_token
from megatron_ext.drafting.served import ServedTarget
from megatron_ext.drafting.spec import require_fits
from megatron_ext.errors import UserError, require
from megatron_ext.files import write_text
from megatron_ext.methods import method_of_checkpoint
from megatron_ext.stages.drafts import draft_from
from megatron_ext.stages.measurements import draft_digest, measurements_of, set_aside_stale
from megatron_ext.stages.session import Session
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints

logger = logging.getLogger(__name__)


def export(session: Session) -> Path:
    """Writes `output_dir/draft`, pushes it if asked to, and returns it."""
    config = session.config

    def work(_: object) -> Path:
        if config.export.push_to:
            require_token()
        checkpoint = _choose(Checkpoints(config.folder / "checkpoints"), config.checkpoint.path)
        target = _served_target(checkpoint, config.target)
        folder = export_checkpoint(checkpoint, config.folder / "draft", target)
        report = measurements_of(folder).get("eval.json")
        card = write_model_card(checkpoint, folder, config.eval.num_draft_tokens, report, target=target)
        if repository := config.export.push_to:
            write_text(folder / "README.md", card.text(draft=repository))
            message = f"Export step {checkpoint.manifest['step']}"
            logger.info("Pushed it to %s.", push(folder, repository, config.export.private, message))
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
    return checkpoint.verified() if path else checkpoints.to_export(checkpoint)


def _served_target(checkpoint: Checkpoint, settings: TargetConfig) -> ServedTarget:
    """For a checkpoint that doesn't describe its target, `target.name` does, if it is given and can be read."""
    manifest = checkpoint.manifest
    if "served" not in manifest and settings.name:
        spec = method_of_checkpoint(manifest).stored_spec(manifest["spec"])
        try:
            files = TargetFiles(settings)
            require_fits(spec, files)
            return ServedTarget.of(files)
        except UserError as error:
            logger.warning("Exporting without the target's config. %s", error)
    return ServedTarget.stored(manifest)


def export_checkpoint(checkpoint: Checkpoint, folder: Path, target: ServedTarget | None = None) -> Path:
    manifest, method = checkpoint.manifest, method_of_checkpoint(checkpoint.manifest)
    require(
        manifest["position"]["skipped"] < manifest["step"],
        f"All {manifest['step']} steps up to {checkpoint.folder} were skipped as not finite, so its draft is untrained "
        "and was not exported. Lower optimizer.lr, or widen precision or target.dtype, in a new output_dir.",
    )
    draft = draft_from(
        method, method.stored_spec(manifest["spec"]), checkpoint.read("vocabulary"), checkpoint.weights()
    )
    replaced = draft_digest(folder)
    method.export(draft, folder, getattr(torch, manifest["dtype"]), target or ServedTarget.stored(manifest))
    set_aside_stale(folder, replaced)
    logger.info("Exported step %d to %s. Reloaded, it decodes as it was trained.", manifest["step"], folder)
    return folder


def write_model_card(
    checkpoint: Checkpoint,
    folder: Path,
    count: int,
    report: dict[str, Any] | None,
    target: ServedTarget | None = None,
) -> ModelCard:
    """Also logs how to serve the draft."""
    manifest, method = checkpoint.manifest, method_of_checkpoint(checkpoint.manifest)
    spec, about = method.stored_spec(manifest["spec"]), {**manifest["about"], "steps": manifest["step"]}
    target = target or ServedTarget.stored(manifest)
    card = ModelCard(method, spec, target, about, count, report, measurements_of(folder).get("speedup.json"))
    write_text(folder / "README.md", card.text())
    lines = method.serve_commands(spec, target, str(folder.absolute()), count)
    if command := next((line for line in lines if not line.startswith("#")), None):
        logger.info("Serve it with:\n%s", "\n".join([*card.caveats(), command]))
    else:
        logger.warning("No engine is known to serve this draft:\n%s", "\n".join(lines))
    return card
