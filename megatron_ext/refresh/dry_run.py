"""The dry run of `refresh`. It samples the new logs as a refresh would, and changes nothing in the home."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.errors import require
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.refresh.home import Home, new_outcome
from megatron_ext.refresh.intake import Intake
from megatron_ext.refresh.ledger import Attempt, Ledger, Outcome
from megatron_ext.refresh.steps import Step, next_step, target_sign
from megatron_ext.refresh.training import training_session
from megatron_ext.refresh.wording import describe_calls
from megatron_ext.run.dry_run import dry_run
from megatron_ext.run.session import Session

logger = logging.getLogger(__name__)


class _Rehearsed(Home):
    """A home that is only read. What a new attempt would write there goes to a scratch folder."""

    def __init__(self, path: Path, scratch: Path) -> None:
        super().__init__(path)
        for file in filter(Path.exists, (self.ledger, self.sides)):
            shutil.copy2(file, scratch)
        self.ledger, self.sides, self._scratch = scratch / self.ledger.name, scratch / self.sides.name, scratch
        self.recorded = Ledger.read(self.ledger) if self.ledger.exists() else Ledger()

    def text_of(self, attempt: int) -> Path:
        last = self.recorded.attempt
        return super().text_of(attempt) if last and attempt <= last.number else self._scratch / "text"


def refresh_dry_run(session: Session) -> Outcome:
    """Logs the plan of the next refresh. Returns an outcome that is in no history."""
    require(session.world.size == 1, "A dry run of refresh takes one process. The slurm keys describe the job.")
    with TemporaryDirectory() as scratch:
        home = _Rehearsed(session.config.folder, Path(scratch))
        attempt = _next_attempt(session, home)
        if attempt is None:
            logger.info("There is nothing new in the logs, so a refresh would end at once.")
        elif attempt.obstacle:
            logger.info("A refresh would not train, as %s.", attempt.cause)
        else:
            _plan(training_session(session, home, attempt), attempt)
        return new_outcome("dry run", home.served, home.served)


def _next_attempt(session: Session, home: _Rehearsed) -> Attempt | None:
    config, last = session.config, home.recorded.attempt
    # A digest would read the weights, so the target is told by its name and its files' dates.
    is_same_target = last and last.target == target_sign(config)
    session.resources["target_digest"] = last.after.target_digest if last and is_same_target else "unread"
    step = next_step(config, home, home.recorded)
    if step in (Step.NOTHING, Step.RESUME):
        return last if step is Step.RESUME else None
    return Intake(session, home, last, step, TrainedPrompts.unknown()).take(lambda: None)


def _plan(session: Session, attempt: Attempt) -> None:
    if not (session.config.data.train or session.config.generate.prompts):
        logger.info("A refresh would not train, as all the new calls are held out.")
        return
    logger.info("A refresh would train on %s.", describe_calls(attempt.counts))
    dry_run(session, judged=(attempt.counts["new_held_out"], attempt.counts["old_held_out"]))
