"""Trains the served draft on what is new in its logs, and promotes the result if it is better."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.errors import Interrupted
from megatron_ext.evaluation.measure import load_to_evaluate
from megatron_ext.evaluation.measurements import measurements_of, write_report
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.evaluation.unseen import trained_before
from megatron_ext.files import staging
from megatron_ext.names import public_name
from megatron_ext.parallel.world import Poll
from megatron_ext.pipeline.training import Exported, card_of, train_and_export
from megatron_ext.publishing.card import ModelCard
from megatron_ext.publishing.copies import copy_draft
from megatron_ext.refresh.adoption import adopt_start
from megatron_ext.refresh.authorship import describe_foreign, foreign_logs
from megatron_ext.refresh.dry_run import refresh_dry_run
from megatron_ext.refresh.expectation import write_chains
from megatron_ext.refresh.gate import Gate, Judgement, cause_to_keep
from megatron_ext.refresh.home import Home, new_outcome
from megatron_ext.refresh.intake import Intake
from megatron_ext.refresh.ledger import Attempt, Ledger, Outcome
from megatron_ext.refresh.origins import CHECKED, Origins
from megatron_ext.refresh.samples import GENERATED, SAMPLES
from megatron_ext.refresh.sides import Sides, settle_samples
from megatron_ext.refresh.steps import Step, next_step, nothing_new, target_sign
from megatron_ext.refresh.training import scratch_folders, training_session, with_samples
from megatron_ext.refresh.wording import describe_calls, describe_gate, describe_lineage, describe_outcome
from megatron_ext.run.drafts import shipped_head
from megatron_ext.run.folder import CARD, CONFIG, EVALUATION, METRICS, REPORT, TRAINED_PROMPTS
from megatron_ext.run.resolve import resolve_inputs
from megatron_ext.run.session import Session
from megatron_ext.run.verdict import require_room_for_target

logger = logging.getLogger(__name__)


def refresh(session: Session) -> Outcome:
    """Returns the refresh's entry in the history. Only rank 0 writes in the home."""
    if session.config.dry_run:
        return refresh_dry_run(session)
    world, home = session.world, Home(session.config.folder)
    session.lock(home.lock)
    ledger, outcome = world.by_leader(lambda _: home.open())
    if outcome is None:
        if session.config.draft.path and not ledger.versions:
            ledger = adopt_start(session, home, ledger)
        _ = session.chat, session.target_digest  # Every rank takes part in these.
        served = world.by_leader(lambda _: home.served)
        seen = trained_before(session, str(home.version(served).draft)) if served else TrainedPrompts.unknown()
        ledger = world.by_leader(lambda poll: _with_attempt(session, home, ledger, seen, poll))
        is_open = ledger.attempt and ledger.attempt.state != "closed"
        outcome = _try(session, home, ledger) if is_open else world.by_leader(lambda _: nothing_new(home))
    logger.info("%s", describe_outcome(outcome))
    world.by_leader(lambda _: home.warn_if_stale(ledger))
    return outcome


def _with_attempt(session: Session, home: Home, ledger: Ledger, seen: TrainedPrompts, poll: Poll) -> Ledger:
    """Returns the ledger with a new or resumed attempt. The attempt stays closed if there is nothing to do."""
    config, last = session.config, ledger.attempt
    step = next_step(config, home, ledger, session.target_digest)
    if last and step is Step.NOTHING:
        last.target = target_sign(config)  # Its files may have been touched.
        ledger.write(home.ledger)
    elif last and step is Step.RESUME:
        last.state = "training"
        ledger.write(home.ledger)
        logger.info("Resuming the unfinished refresh. Newer logs wait for the next.")
    else:
        attempt = Intake(session, home, last, step, seen).take(poll)
        attempt.scratch = list(map(str, scratch_folders(config, home, attempt.number).values()))
        if attempt.has_new_target:
            logger.warning("The target has changed, so it answers its predecessor's requests anew.")
        home.begin(ledger, attempt)
    return ledger


def _try(session: Session, home: Home, ledger: Ledger) -> Outcome:
    """Runs the attempt. A failure is recorded, so that the next call adds newer logs and isn't stuck on these."""
    attempt = ledger.attempt
    assert attempt is not None
    try:
        return _train_and_judge(training_session(session, home, attempt), home, ledger, attempt)
    except Interrupted:
        raise
    except Exception:
        if session.world.leads and attempt.state == "training":
            attempt.state = "failed"
            ledger.write(home.ledger)
        raise


def _train_and_judge(session: Session, home: Home, ledger: Ledger, attempt: Attempt) -> Outcome:
    world, text, keep = session.world, home.text_of(attempt.number), session.config.refresh.keep
    is_fresh = not (attempt.obstacle or session.resumed_run)
    foreign = None
    if is_fresh and not attempt.is_checked:
        session, foreign = _leave_out_foreign_logs(session, home, ledger, attempt)
    gate = Gate(session, text, home.sides, attempt.has_new_target)
    if is_fresh:
        _look_for_obstacles(session, gate, attempt, foreign)
    kept = new_outcome("kept", attempt.served, attempt.served, attempt.cause) | {"calls": attempt.counts}
    if attempt.obstacle:
        return world.by_leader(lambda _: home.decide(ledger, kept, keep))

    world.by_leader(lambda _: _settle_sides(session, home, text))
    logger.info("Training on %s.", describe_calls(attempt.counts))
    served = session.config.draft.path or shipped_head(session)

    def rival(resolved: Session) -> Drafter | None:
        """Loads the served draft. It is loaded before and after training, so that it takes no memory in between."""
        return load_to_evaluate(resolved, served) if served else None

    def rehearse(resolved: Session, draft: Drafter) -> float:
        return gate.judge(resolved).rehearse([draft, *filter(None, [rival(resolved)])])

    exported = train_and_export(session, rehearse)
    if exported is None:
        return new_outcome("paused", attempt.served, attempt.served)
    session = exported.session
    judgement = gate.judge(session).compare(load_to_evaluate(session, str(session.folder.draft)), rival(session))
    outcome = kept | judgement.figures | {"cause": cause_to_keep(**judgement.figures)}

    def decide(_: Poll) -> Outcome:
        _keep_generated(session, text)
        if outcome["cause"]:
            return home.decide(ledger, outcome, keep)
        source = None if attempt.served else public_name(session.config.draft.path or "nothing")
        promoted = outcome | {"outcome": "promoted", "served": ledger.versions + 1, "source": source}
        promoted["target_digest"] = session.target_digest
        card = _write_version(session, home, ledger, exported, promoted, judgement)
        home.decide(ledger, promoted, keep)
        card.log_command(home.current)
        return promoted

    return world.by_leader(decide)


def _leave_out_foreign_logs(
    session: Session, home: Home, ledger: Ledger, attempt: Attempt
) -> tuple[Session, str | None]:
    """Returns a session that trains on the other logs, and a cause for the history if all those checked are foreign."""
    world, text = session.world, home.text_of(attempt.number)
    origins = world.by_leader(lambda _: Origins.read(text, attempt))
    if set(origins.lines["new_answers"]) - {CHECKED}:  # Only then does the target read anything.
        session = resolve_inputs(session)
        require_room_for_target(session)
    foreign = foreign_logs(session, text, origins.lines["new_answers"])
    has_own_log = any(origin >= 0 and origin not in foreign for origin in origins.lines["new_answers"])
    if foreign:
        names = ", ".join(map(origins.name, foreign))
        logger.warning("Left out %s as foreign: %s.", names, describe_foreign(max(foreign.values())))

    def commit(_: Poll) -> dict[str, int]:
        if foreign:
            origins.leave_out(foreign, text, attempt)
        attempt.is_checked = True
        ledger.write(home.ledger)
        return attempt.counts

    attempt.counts = world.by_leader(commit)
    if not foreign:
        return session, None
    session = session.with_config(with_samples(session.config, text, attempt.counts))
    return session, None if has_own_log else f"the new logs are foreign: {describe_foreign(max(foreign.values()))}"


def _look_for_obstacles(session: Session, gate: Gate, attempt: Attempt, foreign: str | None) -> None:
    shortage = gate.shortage
    if not (shortage or session.config.data.train or session.config.generate.prompts):
        shortage = "the new logs are too few to train on, with all held out. They wait for more"
    if foreign and (shortage or attempt.has_new_target):  # A target that wrote none of the logs may be a mistake.
        attempt.refuse("bad_logs", foreign)
    elif shortage:
        attempt.refuse("too_few", shortage)


def _settle_sides(session: Session, home: Home, text: Path) -> None:
    sides = Sides.read(home.sides, session.config.data.held_out)
    settle_samples(sides, text, SAMPLES)
    sides.write(home.sides)


def _keep_generated(session: Session, text: Path) -> None:
    if session.config.trains_on_generated:
        with staging(text / GENERATED) as staged:
            shutil.copyfile(session.config.generated_file, staged)


def _write_version(
    session: Session, home: Home, ledger: Ledger, exported: Exported, outcome: Outcome, judgement: Judgement
) -> ModelCard:
    card = replace(card_of(exported), advice=judgement.advice)
    write_report(session.folder, measurements_of(exported.subject, session.folder), card)
    acceptance = "\n".join([*describe_gate(outcome), *filter(None, [card.acceptance])])
    card = replace(card, acceptance=acceptance, lineage=describe_lineage([*ledger.history, outcome]))
    with home.new_version(ledger, outcome) as version:
        copy_draft(session.folder.draft, version.draft)
        (version / CARD).write_text(card.text(), encoding="utf-8")
        write_chains(version, judgement.chains)
        for name in (TRAINED_PROMPTS, CONFIG, METRICS, REPORT, EVALUATION):
            if (session.folder / name).exists():
                shutil.copy(session.folder / name, version / name)
    return card
