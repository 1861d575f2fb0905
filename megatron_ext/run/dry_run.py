"""The dry run: which settings, how long, and will it fit? It reads the model's config and tokenizer, and no weights."""

import itertools
import logging

from megatron_ext.config import Config
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.drafting.spec import Spec
from megatron_ext.files import gigabytes
from megatron_ext.parallel.world import Poll
from megatron_ext.publishing.families import SGLANG, VLLM
from megatron_ext.run.device import planned_devices
from megatron_ext.run.drafts import warn_of_missing_lines
from megatron_ext.run.duration import Duration
from megatron_ext.run.job import Job, survey
from megatron_ext.run.needs import Need, estimate_for
from megatron_ext.run.plan import note_little_data
from megatron_ext.run.resolve import provisional_spec, resolve_inputs
from megatron_ext.run.session import Session
from megatron_ext.run.verdict import as_typed, describe_fit, require_fit
from megatron_ext.settings import budget
from megatron_ext.settings.rules import planned_tokens
from megatron_ext.target.decoding.capacity import MOST_SLOTS
from megatron_ext.target.memory import TargetMemory
from megatron_ext.training.checkpoint import BYTES_PER_PARAMETER

logger = logging.getLogger(__name__)


def dry_run(session: Session, judged: tuple[int, ...] = ()) -> tuple[Config, Spec]:
    """Logs the plan, and returns the config and the draft's shape that a real run would have.

    It raises `UserError` if the job doesn't fit. `judged` has the sizes of other sets of prompts to be evaluated on.
    """
    session = resolve_inputs(session)
    provisional_spec(session)  # A draft that can't be built is refused before the data is read.
    job = Job.of(*survey(session), planned_devices(session))
    warn_of_missing_lines(job.session, job.spec, VLLM, SGLANG)
    config, duration = job.session.config, Duration(job)
    parameters = estimate_for(job.session, job.spec, job.scale).draft_parameters
    seconds = _seconds(job, duration, judged)
    lines = [
        _heading(job),
        f"parameters: target {job.scale.target.total:,}, draft {parameters:,}",
        _length(job, duration),
        _time(job, seconds),
        f"settings that you left open, for T = {planned_tokens(config, job.scale):,.0f} answer tokens of training:",
        *(f"  {key}={as_typed(config.get(key))}, from {source}" for key, source in sorted(config.sources().items())),
        *_memory(job),
    ]
    logger.info("%s", "\n  ".join(lines))
    note_little_data(duration.steps, duration.steps_an_epoch, "would see")
    require_fit(job)
    logger.info("%s\n  %s", describe_fit(job), _cost(job, seconds))
    return config, job.spec


def _heading(job: Job) -> str:
    devices = job.scale.devices
    card = f" ({job.device.name})" if devices.type == "cuda" else ""
    heading = f"Dry run for {devices.ranks} x {devices.type}{card}. "
    if devices.ranks > job.session.world.size:
        return heading + "That is the job of the slurm keys. For one process, set slurm.nodes=1 slurm.gpus_per_node=1"
    return heading + "plan.gpu, the slurm keys and parallel.device change that"


def _length(job: Job, duration: Duration) -> str:
    corpus = job.scale.corpus
    if job.data.unwritten:
        return (
            f"steps: known once there is data; feature cache: {gigabytes(job.cache_bytes_per_token * 1e6)} for each "
            f"million tokens. The rest assumes {len(corpus.lengths):,} answers of {corpus.mean_answer:,.0f} tokens"
        )
    about = "about " if job.session.config.train.minutes else ""
    return (
        f"steps: {about}{duration.steps:,} ({duration.steps_an_epoch:,} an epoch) over {len(corpus.lengths):,} "
        f"conversations; feature cache: {gigabytes(job.cache_bytes)}"
    )


def _seconds(job: Job, duration: Duration, judged: tuple[int, ...]) -> dict[str, float]:
    config, corpus = job.session.config, job.scale.corpus
    most, usual_prompt = config.eval.max_prompts or len(corpus.lengths), corpus.mean_length - corpus.mean_answer
    held_out = job.data.manifest.held_out if job.data.manifest else round(config.data.held_out * len(corpus.lengths))
    evaluation = sum(duration.evaluating(min(count, most), usual_prompt) for count in (held_out, *judged))
    if lengths := _given_prompts(job.session):
        evaluation += duration.evaluating(len(lengths), sum(lengths) / len(lengths))
    generation = min(duration.generating, budget.GENERATING * budget.seconds_in(config))
    return {"generation": generation, **duration.training, "evaluation": evaluation}


def _given_prompts(session: Session) -> list[int]:
    """Returns the lengths of as many prompts of `data.eval` as are evaluated."""
    config, chat = session.config, session.chat

    def measure(poll: Poll) -> list[int]:
        prompts = read_conversations(config.data.eval_sources(), config.data, chat.prompt, poll)
        return list(map(len, itertools.islice(prompts, config.eval.max_prompts)))

    return session.world.by_leader(measure) if config.data.eval else []


def _time(job: Job, seconds: dict[str, float]) -> str:
    if not all(need.fits for need in job.needs):
        return "time: known once the job fits"
    parts = ", ".join(f"{part} {value / 60:,.1f}" for part, value in seconds.items() if value)
    minutes, limit = sum(seconds.values()) / 60, job.session.config.train.minutes
    return f"time: about {minutes:,.1f} minutes ({parts}). train.minutes " + (
        f"limits it to {limit:g}" if limit else "sets a limit"
    )


def _cost(job: Job, seconds: dict[str, float]) -> str:
    hours = {part: job.scale.devices.ranks * value / 3600 for part, value in seconds.items()}
    total, generating, evaluating = sum(hours.values()), hours["generation"], hours["evaluation"]
    unit = "GPU-hours" if job.device.type == "cuda" else "hours of a CPU rank"
    return (
        f"It costs about {total:,.2f} {unit}: {generating:,.2f} for generating, "
        f"{total - generating - evaluating:,.2f} for training, and {evaluating:,.2f} for evaluating."
    )


def _memory(job: Job) -> list[str]:
    found = estimate_for(job.session, job.spec, job.scale)
    return [
        f"checkpoint: {gigabytes(BYTES_PER_PARAMETER * found.draft_parameters)} each",
        f"host memory: {gigabytes(4 * found.draft_parameters)} for each rank's first weights, in fp32. The export "
        "needs about three times that, on one rank",
        f"memory per device: {gigabytes(found.peak)} of tensors in training, or {gigabytes(found.from_cache.peak)} "
        "from a cache",
        *(f"  {part}: {gigabytes(size)}" for part, size in found.held.items()),
        "  and the largest of",
        *(f"    {part}: {gigabytes(size)}" for part, size in found.in_turn.items()),
        *([_decoding(job)] if job.session.backend.reader.loads_layers else []),
        *map(_describe, job.needs),
    ]


def _describe(need: Need) -> str:
    parts = need.tensors if need.phase != "training" else {"tensors": sum(need.tensors.values())}
    listed = ", ".join(
        f"{part} {gigabytes(size)}" for part, size in (parts | {"runtime": need.runtime}).items() if size
    )
    return f"{need.phase}: {gigabytes(need.total)} of {gigabytes(need.available)} ({listed})"


def _decoding(job: Job) -> str:
    """Describes the KV cache. The decoder takes it from the free memory, so only the size of a token is known."""
    memory = TargetMemory(job.session.files, job.device.type)
    return (
        f"KV cache in generation and evaluation: {gigabytes(1000 * memory.cached_token())} for each 1,000 tokens. "
        f"The decoder runs up to {MOST_SLOTS[memory.device_type]} answers at once, as the free memory allows"
    )
