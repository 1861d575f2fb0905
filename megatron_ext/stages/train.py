"""Goes from a model name and a data file to an exported, evaluated draft."""

import logging
from dataclasses import replace

from megatron_ext.evaluation.measure import greedy_acceptance
from megatron_ext.evaluation.measurements import Subject
from megatron_ext.evaluation.subjects import comparable_start
from megatron_ext.files import scratch_beside
from megatron_ext.pipeline.exporting import place_draft
from megatron_ext.pipeline.training import Exported, answering, card_of, evaluate_export, train_and_export
from megatron_ext.publishing.copies import copy_draft
from megatron_ext.run.drafts import draft_folder, published_spec
from megatron_ext.run.dry_run import dry_run
from megatron_ext.run.session import Session
from megatron_ext.settings.draft import with_baseline
from megatron_ext.stages import Result

logger = logging.getLogger(__name__)


def train(session: Session) -> Result:
    if session.config.dry_run:
        dry_run(session)
        return Result(None, None)
    exported = train_and_export(session)
    if exported is None:
        return Result(None, None)
    exported = _or_the_start(exported)
    session.world.by_leader(lambda _: card_of(exported).log_command(session.folder.draft))
    return Result(session.folder.draft, exported.evaluation)


def _or_the_start(exported: Exported) -> Exported:
    """Replaces the trained draft with the starting draft, if that has the higher acceptance length."""
    session, evaluation = exported.session, exported.evaluation
    start, folder = comparable_start(session), session.folder
    if not (start and evaluation and evaluation["rounds"]):
        return exported
    if session.config.eval.baseline == start:
        before = evaluation["baseline"]["acceptance_length"]
    else:
        before = greedy_acceptance(session, start, exported.selection.prompts, answering(session))
    if before <= evaluation["acceptance_length"]:
        return exported
    logger.warning(
        "Training made the draft worse: it accepts %.3f, and the starting draft %.3f. So %s is the starting draft. "
        "Lower optimizer.lr, or give more data. `export` still writes the trained one.",
        *(evaluation["acceptance_length"], before, folder.draft),
    )
    source = draft_folder(session, start)

    def place(_: object) -> Subject:
        with scratch_beside(folder.draft) as copy:
            copy_draft(source, copy)
            return place_draft(copy, exported.checkpoint, exported.record, folder)

    subject = session.world.by_leader(place)
    if session.config.eval.baseline == start:
        session = session.with_config(with_baseline(session.config, None, "the starting draft's win"))
    evaluation = evaluate_export(session, exported.selection)
    return replace(exported, subject=subject, evaluation=evaluation, start=published_spec(session, start))
