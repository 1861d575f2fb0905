"""Turns a checkpoint into a draft that the engines load. Needs one process, and no target."""

import logging
from dataclasses import replace
from pathlib import Path

from megatron_ext.drafting.spec import require_fits
from megatron_ext.errors import UserError, require
from megatron_ext.pipeline.exporting import export_checkpoint, write_card_and_report
from megatron_ext.publishing.hub import Repository, sealed
from megatron_ext.run.folder import CARD
from megatron_ext.run.record import RunRecord
from megatron_ext.run.session import Session
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.served import ServedTarget
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints

logger = logging.getLogger(__name__)


def export(session: Session) -> Path:
    """Writes `output_dir/draft`, pushes it if asked to, and returns it."""
    config, folder = session.config, session.folder

    def work(_: object) -> None:
        checkpoint = _choose(Checkpoints(folder.checkpoints), config.checkpoint.path)
        folder.claim_export()
        name = config.export.push_to
        repository = Repository.checked(name, config.export.private) if name else None
        record = _with_target(RunRecord.of(checkpoint), config.target)
        subject = export_checkpoint(checkpoint, record, folder)
        card = write_card_and_report(config, checkpoint, record, subject)
        card.log_command(folder.draft)
        if repository:
            folder.write(CARD, sealed(card.text(draft=repository.name), folder.draft))
            logger.info("Pushed it to %s.", repository.push(folder.draft, f"Export step {checkpoint.step}"))

    session.world.by_leader(work)
    return folder.draft


def _choose(checkpoints: Checkpoints, path: str | None) -> Checkpoint:
    if path not in (None, "best"):
        folder = Path(str(path)).expanduser()
        require(
            (folder / "manifest.json").exists(), f"checkpoint.path={path} is not a checkpoint. Name its step-N folder."
        )
        return Checkpoint(folder).verified()
    checkpoint = checkpoints.best() if path else checkpoints.newest()
    if checkpoint is None:
        kind = "checkpoint that was evaluated (see eval.every)" if path else "checkpoint"
        raise UserError(f"{checkpoints.folder} has no {kind}. Set output_dir to a run's folder, or checkpoint.path.")
    return checkpoint.verified() if path else checkpoints.to_export(checkpoint)


def _with_target(record: RunRecord, settings: TargetConfig) -> RunRecord:
    """Completes the record from `target.name`, if that is given. Older checkpoints say less about their target."""
    if record.served.has_only_full_attention is not None or not settings.name:
        return record
    files = TargetFiles(settings)
    require_fits(record.draft_spec, files)
    served = ServedTarget.of(files)
    if record.served.layers is not None:  # Only the first release's say nothing but its name.
        served = replace(record.served, has_only_full_attention=served.has_only_full_attention)
    return replace(record, served=served)
