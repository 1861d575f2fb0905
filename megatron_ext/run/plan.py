"""The plan for a call of `train`: its resolved config, its draft, its steps, and the checkpoint to resume from."""

import logging
from dataclasses import dataclass

from megatron_ext.config import Config
from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import summarise
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.files import differences
from megatron_ext.run.drafts import initial_draft
from megatron_ext.run.features import is_cached
from megatron_ext.run.folder import EVALUATION, METRICS, SPEEDUP
from megatron_ext.run.fp8 import adopt_stored_fp8, resolve_fp8
from megatron_ext.run.record import Origin, RunRecord
from megatron_ext.run.recording import describe_run, write_settings
from megatron_ext.run.resolve import provisional_spec, resolve_draft, resolve_kernels, scale_of
from megatron_ext.run.session import Session
from megatron_ext.run.sizes import resolve_sizes
from megatron_ext.settings.budget import has_time_to_cache
from megatron_ext.settings.data import without_held_out
from megatron_ext.settings.rules import schedule_steps
from megatron_ext.settings.scale import CorpusSize, Devices, Scale
from megatron_ext.training.checkpoint import Checkpoint, Checkpoints
from megatron_ext.training.trainer import Position

logger = logging.getLogger(__name__)

_MOST_OF_AN_EPOCH = 0.75


@dataclass(frozen=True)
class Plan:
    """Everything that training needs, decided before the first step. It is the same on every rank."""

    config: Config
    """The config with every setting resolved."""
    corpus: Corpus
    summary: str
    """A summary of the corpus, for the log."""
    draft: Drafter
    """The draft, with its initial weights."""
    order: Order
    steps: int
    """The length of the schedule. A run with a time limit spreads the schedule over more or fewer steps."""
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
    return scale_of(session, spec, size, devices, is_cached(session, corpus, spec, session.config.target.fp8 is True))


def note_little_data(steps: int, steps_per_epoch: int, verb: str) -> None:
    """Logs how much of its data a run trains on, if that is little."""
    if steps < _MOST_OF_AN_EPOCH * steps_per_epoch:
        logger.info(
            "The run %s only %.2g%% of its data: %d of an epoch's %d steps. Raise train.minutes or train.max_steps "
            "to use the rest.",
            *(verb, 100 * steps / steps_per_epoch, steps, steps_per_epoch),
        )


def stored_steps(session: Session) -> int | None:
    """Returns the number of steps that the resumed run planned, or None for a new run."""
    return session.resumed_run.settings["train.max_steps"] if session.resumed_run else None


def _resolve_training(session: Session, corpus: Corpus) -> tuple[Session, Spec, Scale]:
    """Resolves the settings that had to wait for the corpus."""
    if session.config.data.held_out and not (session.resumed_run or corpus.manifest.held_out):
        session = session.with_config(without_held_out(session.config))  # The corpus was too small to split.
    provisional = provisional_spec(session)
    session = adopt_stored_fp8(session, corpus, provisional)
    scale = scale_for(session, corpus, provisional)
    session, spec = resolve_draft(session, scale)
    session = resolve_kernels(session, spec)
    session = resolve_fp8(session, corpus, spec, scale)
    return resolve_sizes(session, spec, scale), spec, scale


def plan_training(session: Session, origin: Origin, corpus: Corpus, checkpoints: Checkpoints) -> Plan:
    """Resolves the remaining settings and returns the plan. Refuses if the checkpoints belong to another run."""
    session, spec, scale = _resolve_training(session, corpus)
    config, world, sources = session.config, session.world, session.config.training_sources()
    counts = corpus.token_counts(spec.target_vocab_size, world)
    draft = initial_draft(session, spec, counts)
    weights = [source.weight for source in sources]
    order = Order(corpus.sources, weights, config.train.global_batch_size, config.train.seed)
    steps = schedule_steps(config, scale, order.steps_per_epoch, stored_steps(session))
    reuses_features = steps > order.steps_per_epoch and has_time_to_cache(config, scale)
    record, is_over = describe_run(session, origin, corpus, draft, steps), False
    if resumed := checkpoints.newest(world):
        position = Position(**resumed.manifest["position"])
        is_over = resumed.step >= (position.last_step or steps) or _has_stalled(resumed, config.train.patience)
        record = RunRecord.of(resumed).continued_as(record, resumed.step, is_over, session.folder)
    vocabulary, tokenizer = draft.vocabulary.numpy(), session.files.tokenizer
    summary = world.by_leader(lambda _: summarise(corpus, counts.supervised, vocabulary, tokenizer, sources))
    return Plan(config, corpus, summary, draft, order, steps, reuses_features, record, resumed, is_over)


def begin(session: Session, plan: Plan, checkpoints: Checkpoints) -> None:
    """Makes the run's folder ready for the steps to come. Only one rank calls this."""
    folder, changes = session.folder, plan.record.changes
    checkpoints.tidy(plan.done)
    write_settings(session, plan.record)
    if not plan.resumed:
        folder.write(METRICS, "")
    elif changes and changes[-1].last_step == plan.done:
        before = changes[-1].settings
        now = {key: plan.record.settings[key] for key in before}
        logger.warning("The run resumes with changed settings: %s.", differences(before, now))
    for name in (EVALUATION, SPEEDUP):
        if (folder / name).exists():
            folder.set_aside(name, "was measured on an earlier draft")


def _has_stalled(checkpoint: Checkpoint, patience: int | None) -> bool:
    position = Position(**checkpoint.manifest["position"])
    return bool(checkpoint.manifest["stalled"] and patience and position.stalls(position.scored_by) >= patience)
