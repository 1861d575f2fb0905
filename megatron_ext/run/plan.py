"""What a call of `train` has to do: its draft, its steps, and the checkpoint that it goes on from."""

import logging
from dataclasses import dataclass

from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import summarise
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.files import differences
from megatron_ext.run.budget import has_time_to_cache
from megatron_ext.run.drafts import initial_draft
from megatron_ext.run.features import is_cached
from megatron_ext.run.folder import EVALUATION, METRICS, SPEEDUP
from megatron_ext.run.fp8 import adopt_stored_fp8, resolve_fp8
from megatron_ext.run.record import Origin, RunRecord
from megatron_ext.run.resolve import provisional_spec, resolve, scale_of, select_kernels
from megatron_ext.run.rules import planned_steps
from megatron_ext.run.scale import CorpusSize, Devices, Scale
from megatron_ext.run.session import Session
from megatron_ext.run.settings import describe_run, write_settings
from megatron_ext.run.sizes import resolve_sizes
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
    """Of the schedule. A run that has to end in time spreads it over more or fewer."""
    reuses_features: bool
    record: RunRecord
    resumed: Checkpoint | None
    is_over: bool

    @property
    def done(self) -> int:
        return self.resumed.step if self.resumed else 0


def scale_for(session: Session, corpus: Corpus, spec: Spec) -> Scale:
    world, size = session.world, CorpusSize.of(corpus, [source.weight for source in session.config.training_sources()])
    # Every rank must come to the same settings, even if the nodes' cores differ.
    devices = world.broadcast(Devices.here(world.device.type, world.size))
    adopt_stored_fp8(session, corpus, spec)
    return scale_of(session, spec, size, devices, is_cached(session, corpus, spec, session.config.target.fp8 is True))


def resolve_for(session: Session, corpus: Corpus) -> tuple[Spec, Scale]:
    """Fills the open settings, and chooses the kernels."""
    scale = scale_for(session, corpus, provisional_spec(session))
    spec = resolve(session, scale)
    select_kernels(session, spec)
    resolve_fp8(session, corpus, spec, scale)
    resolve_sizes(session, spec, scale)
    return spec, scale


def schedule_steps(session: Session, scale: Scale, steps_per_epoch: int) -> int:
    config, resumed_run = session.config, session.resumed_run
    if most := config.train.most_steps(steps_per_epoch):
        return most
    if not config.train.minutes:
        return steps_per_epoch
    return resumed_run.settings["train.max_steps"] if resumed_run else planned_steps(config, scale)


def plan_training(session: Session, origin: Origin, corpus: Corpus, checkpoints: Checkpoints) -> Plan:
    """Refuses if the checkpoints are another run's."""
    spec, scale = resolve_for(session, corpus)
    config, world, sources = session.config, session.world, session.config.training_sources()
    counts = corpus.token_counts(spec.target_vocab_size, world)
    draft = initial_draft(session, spec, counts)
    weights = [source.weight for source in sources]
    order = Order(corpus.sources, weights, config.train.global_batch_size, config.train.seed)
    steps = schedule_steps(session, scale, order.steps_per_epoch)
    reuses_features = steps > order.steps_per_epoch and has_time_to_cache(config, scale)
    record, is_over = describe_run(session, origin, corpus, draft, steps), False
    if resumed := checkpoints.newest(world):
        position = Position(**resumed.manifest["position"])
        is_over = resumed.step >= (position.last_step or steps) or _has_stalled(resumed, config.train.patience)
        record = RunRecord.of(resumed).continued_as(record, resumed.step, is_over, session.folder)
    vocabulary, tokenizer = draft.vocabulary.numpy(), session.files.tokenizer
    summary = world.by_leader(lambda _: summarise(corpus, counts.supervised, vocabulary, tokenizer, sources))
    return Plan(corpus, summary, draft, order, steps, reuses_features, record, resumed, is_over)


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
