"""What a call of `train` has to do: its draft, its steps, and the checkpoint that it goes on from."""

import logging
from dataclasses import dataclass

from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import summarise
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.files import differences
from megatron_ext.run.drafts import initial_draft
from megatron_ext.run.folder import EVALUATION, METRICS, SPEEDUP
from megatron_ext.run.record import Origin, RunRecord
from megatron_ext.run.session import Session
from megatron_ext.run.settings import describe_run, write_settings
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from megatron_ext.training.trainer import Position

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The same on every rank."""

    corpus: Corpus
    summary: str
    """Of the corpus, for the log."""
    draft: Drafter
    """With its first weights."""
    order: Order
    steps: int
    record: RunRecord
    resumed: Checkpoint | None
    is_over: bool

    @property
    def done(self) -> int:
        return self.resumed.step if self.resumed else 0


def plan_training(session: Session, spec: Spec, origin: Origin, corpus: Corpus, checkpoints: Checkpoints) -> Plan:
    """Refuses if the checkpoints are another run's."""
    config, world, sources = session.config, session.world, session.config.training_sources()
    counts = corpus.token_counts(spec.target_vocab_size, world)
    draft = initial_draft(session, spec, counts)
    weights = [source.weight for source in sources]
    order = Order(corpus.sources, weights, config.train.global_batch_size, config.train.seed)
    steps = config.train.total_steps(order.steps_per_epoch)
    record, is_over = describe_run(session, origin, corpus, draft, steps), False
    if resumed := checkpoints.newest(world):
        is_over = resumed.step >= steps or _has_stalled(resumed, config.train.patience)
        record = RunRecord.of(resumed).continued_as(record, resumed.step, is_over, session.folder)
    vocabulary, tokenizer = draft.vocabulary.numpy(), session.files.tokenizer
    summary = world.by_leader(lambda _: summarise(corpus, counts.supervised, vocabulary, tokenizer, sources))
    return Plan(corpus, summary, draft, order, steps, record, resumed, is_over)


def begin(session: Session, plan: Plan, checkpoints: Checkpoints) -> None:
    """Makes the run's folder ready for the steps to come. For one rank."""
    folder, changes = session.folder, plan.record.changes
    checkpoints.tidy(plan.done)
    write_settings(session, plan.record)
    if not plan.resumed:
        folder.write(METRICS, "")
    elif changes and changes[-1].last_step == plan.done:
        before = changes[-1].settings
        now = {key: plan.record.settings[key] for key in before}
        logger.warning("The run goes on with other settings: %s.", differences(before, now))
    for name in (EVALUATION, SPEEDUP):
        if (folder / name).exists():
            folder.set_aside(name, "is of an earlier draft")


def _has_stalled(checkpoint: Checkpoint, patience: int | None) -> bool:
    position = Position(**checkpoint.manifest["position"])
    return bool(checkpoint.manifest["stalled"] and patience and position.stalls(position.scored_by) >= patience)
