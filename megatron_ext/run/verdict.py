"""Says whether a job fits its devices, and refuses a real run that can't, before it loads the target's weights."""

import json
import logging
import shlex
from contextlib import suppress

import numpy as np

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.errors import UserError
from megatron_ext.files import gigabytes
from megatron_ext.run.device import planned_devices, ranks_on_a_node
from megatron_ext.run.job import Data, Job, survey, will_generate
from megatron_ext.run.needs import ESTIMATE_ERROR, Need
from megatron_ext.run.plan import stored_steps
from megatron_ext.run.remedy import Change, smallest_change
from megatron_ext.run.session import Session
from megatron_ext.settings.data import without_held_out
from megatron_ext.settings.scale import CorpusSize
from megatron_ext.training.checkpoint import Checkpoints, Damaged

logger = logging.getLogger(__name__)


def require_room(session: Session, corpus: Corpus) -> None:
    """Refuses a run that is beyond its devices by more than the estimate's error, and warns of one within it."""
    if _has_trained(session):
        return
    if not corpus.manifest.held_out:
        session = session.with_config(without_held_out(session.config))
    data = Data.of(session, corpus, _may_be_cached(session))
    job = Job.of(session, data, planned_devices(session))
    if not all(need.may_fit for need in job.needs):
        raise UserError(refusal(job))
    if not all(need.surely_fits for need in job.needs):
        logger.warning("%s", describe_fit(job))


def require_room_for_target(session: Session) -> None:
    """Works as `require_room` does before there is a corpus. It assumes the least data, and so the smallest draft."""
    if session.resumed_run:
        return
    least, devices = CorpusSize.guessed(np.ones(1, int), max_new_tokens=1), planned_devices(session)
    data = Data(least, None, least if will_generate(session) else None, _may_be_cached(session))
    smallest = Job.of(session.with_config(without_held_out(session.config)), data, devices)
    if not all(need.may_fit for need in smallest.needs):
        raise UserError(refusal(Job.of(*survey(session), devices)))


def require_fit(job: Job) -> None:
    """Refuses a dry run's job if its estimate doesn't fit."""
    engine, per_node = job.session.config.engine, ranks_on_a_node(job.session)
    if engine.python and job.device.type == "cuda" and per_node % engine.tensor_parallel:
        cause = f"engine.tensor_parallel={engine.tensor_parallel} doesn't divide the {per_node} GPUs of a node."
        raise UserError(f"The job does not fit on {_devices(job)}: {cause} {_remedy(job)}")
    if not all(need.fits for need in job.needs):
        raise UserError(refusal(job))


def describe_fit(job: Job) -> str:
    """Describes a job that is not refused."""
    if doubtful := next((need for need in job.needs if not need.surely_fits), None):
        return (
            f"The job may run out of memory on {_devices(job)}: {_describe(doubtful)}. In the worst case, with the "
            f"estimate's error of {ESTIMATE_ERROR - 1:.0%}, it needs {gigabytes(doubtful.at_most)}."
        )
    return f"The job fits on {_devices(job)}: {_describe(job.needs[0])}."


def refusal(job: Job) -> str:
    need = job.needs[0]
    largest, size = max(need.tensors.items(), key=lambda part: part[1])
    cause = f"{_describe(need)}. The largest part is the {largest}, at {gigabytes(size)}."
    return f"The job does not fit on {_devices(job)}: {cause} {_remedy(job)}"


def as_typed(value: object) -> str:
    """Formats a value as it is typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _remedy(job: Job) -> str:
    """The keys come last, with no full stop, so that they can be copied."""
    found = smallest_change(job)
    if found is None:
        return "No layout makes it fit. Lower data.max_length, or choose a smaller draft or a larger device."
    change, changed = found
    notes = _notes(job, change, changed)
    if job.session.config.engine.args and "engine.args" in change:  # The user's own flags may hold a secret.
        notes.append(f"Add {change.pop('engine.args')[-1]} to engine.args.")
    return " ".join([*notes, f"It fits on {_devices(changed)} with: {_keys(change)}"])


def _notes(job: Job, change: Change, changed: Job) -> list[str]:
    notes = []
    if "target.shard" in change:
        notes.append("A sharded target generates and evaluates slowly, so prefer engine.python if you have vLLM.")
    if "features.cache" in change:
        notes.append(f"A feature cache would take {gigabytes(changed.cache_bytes)} of disk.")
    if "slurm.gpus_per_node" in change and not job.session.config.dry_run:
        notes.append("More GPUs need submit, or torchrun.")
    return notes


def _keys(change: Change) -> str:
    return shlex.join(f"{key}={as_typed(value)}" for key, value in change.items())


def _describe(need: Need) -> str:
    return f"{need.phase} needs {gigabytes(need.total)} of each device, and has {gigabytes(need.available)}"


def _devices(job: Job) -> str:
    return f"{job.scale.devices.ranks} x {job.device.name}"


def _has_trained(session: Session) -> bool:
    """Returns True if a resumed run has taken all its steps. Resuming reports a damaged checkpoint."""
    steps = stored_steps(session)

    def has_last_step(_: object) -> bool:
        for checkpoint in reversed(Checkpoints(session.folder.checkpoints).all()):
            with suppress(Damaged):
                return steps is not None and checkpoint.step >= steps
        return False

    return session.world.by_leader(has_last_step)


def _may_be_cached(session: Session) -> bool:
    """Returns True if there is any feature cache. To tell whose it is, the target's weights would have to be read."""
    config = session.config
    return config.features.cache != "never" and session.world.by_leader(lambda _: any(config.features_folder.glob("*")))
