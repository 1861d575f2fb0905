"""Writes a checkpoint's draft, its model card and the run's report."""

import logging
import shutil
from pathlib import Path

import torch

from megatron_ext.config import Config
from megatron_ext.drafting.spec import Spec
from megatron_ext.evaluation.advice import advice_from
from megatron_ext.evaluation.measurements import Measurement, Subject, measurements_of, write_report
from megatron_ext.evaluation.speedup import describe_speedup
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.evaluation.wording import describe
from megatron_ext.files import scratch_beside
from megatron_ext.monitoring.progress import progress
from megatron_ext.names import public_name
from megatron_ext.publishing.card import ModelCard
from megatron_ext.run.drafts import draft_digest, draft_from
from megatron_ext.run.folder import CARD, DRAFT_CONFIG, EVALUATION, SPEEDUP, TRAINED_PROMPTS, WEIGHTS, RunFolder
from megatron_ext.run.record import RunRecord
from megatron_ext.settings.draft import with_chain_lengths
from megatron_ext.training.checkpoint import Checkpoint
from megatron_ext.training.trainer import Position

logger = logging.getLogger(__name__)


@progress("exporting the draft, and checking it")
def export_checkpoint(checkpoint: Checkpoint, record: RunRecord, folder: RunFolder) -> Subject:
    """Writes the draft's config and weights. Other files in its folder stay."""
    Position(**checkpoint.manifest["position"]).require_trained(checkpoint.folder)
    method = record.drafting_method
    draft = draft_from(method, record.draft_spec, checkpoint.read("vocabulary"), checkpoint.weights())
    with scratch_beside(folder.draft) as exported:
        method.export(draft, exported, getattr(torch, record.dtype), record.served)
        subject = place_draft(exported, checkpoint, record, folder)
    logger.info("Exported step %d to %s. Reloaded, it decodes as it was trained.", checkpoint.step, folder.draft)
    return subject


def place_draft(source: Path, checkpoint: Checkpoint, record: RunRecord, folder: RunFolder) -> Subject:
    """Moves a draft's two files from `source` to the run's draft folder."""
    subject = Subject(draft_digest(source), record.target_digest)
    if trained := TrainedPrompts.in_checkpoint(checkpoint):
        with folder.writing(TRAINED_PROMPTS) as staged:
            trained.save(staged, subject.draft_digest)
    folder.withdraw(CARD)  # Its figures may be another draft's.
    for name in (DRAFT_CONFIG, WEIGHTS):
        with folder.writing(name) as staged:
            shutil.move(source / Path(name).name, staged)
    return subject


def write_card_and_report(
    config: Config, checkpoint: Checkpoint, record: RunRecord, subject: Subject, start: Spec | None = None
) -> ModelCard:
    """Writes the card and the report, which quote what was measured on this draft and target.

    `start` is the starting draft's spec, if that draft was exported in place of the trained one.
    """
    folder = RunFolder(config.folder)
    measured = measurements_of(subject, folder)
    card = model_card(config, record, measured, _describe_training(record, checkpoint.step, bool(start)), start)
    folder.write(CARD, card.text())
    write_report(folder, measured, card)
    return card


def model_card(
    config: Config, record: RunRecord, measured: dict[str, Measurement], training: str = "", start: Spec | None = None
) -> ModelCard:
    spec, evaluation, speedup = start or record.draft_spec, measured.get(EVALUATION), measured.get(SPEEDUP)
    baseline = evaluation and evaluation["baseline"]
    return ModelCard(
        record.drafting_method,
        spec,
        record.served,
        training,
        num_draft_tokens=with_chain_lengths(config, spec).eval.guesses,
        acceptance=describe(evaluation, with_groups=False) if evaluation else None,
        speedup=describe_speedup(speedup) if speedup else None,
        advice=advice_from(evaluation, speedup),
        is_beaten=bool(baseline and (baseline["difference"] or 0) < 0),
    )


def _describe_training(record: RunRecord, steps: int, is_the_start: bool) -> str:
    data, drawn = record.data, steps * record.settings["train.global_batch_size"]
    conversations = f"{data.conversations:,}"
    if drawn < data.conversations:  # A source with a weight above 1 may give the same conversation twice.
        conversations = f"{'at most ' if max(data.weights) > 1 else ''}{drawn:,} of its {conversations}"
    training = f"{', '.join(map(public_name, data.names))} ({conversations} conversations, {steps:,} steps)"
    return f"that of the starting draft, which training on {training} did not improve" if is_the_start else training
