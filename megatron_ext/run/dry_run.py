"""The dry run: which settings, how long, and will it fit? It reads the model's config and tokenizer, and no weights."""

import json
import logging
import math

import numpy as np
import torch

from megatron_ext.config import Config
from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.features.cache import bytes_per_token
from megatron_ext.files import gigabytes
from megatron_ext.parallel.world import Poll
from megatron_ext.publishing.families import SGLANG, VLLM
from megatron_ext.run.corpus import answered_corpus
from megatron_ext.run.data_limits import is_too_small_to_split
from megatron_ext.run.drafts import training_method, warn_of_missing_lines
from megatron_ext.run.fp8 import assume_fp8
from megatron_ext.run.memory import Estimate
from megatron_ext.run.plan import stored_steps
from megatron_ext.run.resolve import provisional_spec, resolve_draft, resolve_inputs, scale_of
from megatron_ext.run.session import Session
from megatron_ext.run.sizes import estimate_for, resolve_sizes
from megatron_ext.settings.budget import would_cache
from megatron_ext.settings.data import without_held_out
from megatron_ext.settings.rules import planned_steps, planned_tokens, schedule_steps
from megatron_ext.settings.scale import CorpusSize, Devices, Scale
from megatron_ext.target.decoding.capacity import MOST_SLOTS
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from megatron_ext.target.memory import TargetMemory
from megatron_ext.training.checkpoint import BYTES_PER_PARAMETER

logger = logging.getLogger(__name__)

_IN_VLLM = (
    "vLLM runs the target's layers, so their size and quantisation don't matter to the ranks. An engine that runs "
    "beside online training takes half of each GPU."
)
_START_AND_END_S = 30


def dry_run(session: Session) -> tuple[Config, Spec]:
    """Logs the plan, and returns the config and the draft's shape that a real run would have."""
    session = resolve_inputs(session)
    devices, spec = _devices(session), provisional_spec(session)
    unwritten = _unwritten(session) if session.config.trains_on_generated else None
    manifest, size = _corpus(session, unwritten)
    if manifest and is_too_small_to_split(session, manifest):
        session = session.with_config(without_held_out(session.config))
        manifest, size = _corpus(session, unwritten)
    scale = scale_of(session, spec, size, devices)
    session, spec = resolve_draft(session, scale)
    warn_of_missing_lines(session, spec, VLLM, SGLANG)
    session = resolve_sizes(assume_fp8(session, spec, scale), spec, scale)
    config, files = session.config, session.files
    found = estimate_for(session, config, spec, scale)
    per_token = bytes_per_token(len(spec.taps), spec.hidden_size, files.dtype(devices.type))
    lines = [
        f"Dry run for {devices.ranks} x {devices.type} (the slurm keys and parallel.device change that)",
        f"parameters: target {scale.target.total:,}, draft {found.draft_parameters:,}",
        _length(session, scale, manifest, per_token),
        _time(session, scale, spec, manifest, unwritten),
        f"settings that you left open, for T = {planned_tokens(config, scale):,.0f} answer tokens of training:",
        *(f"  {key}={_shown(config.get(key))}, from {source}" for key, source in sorted(config.sources().items())),
        *_memory(session, found, TargetMemory(files, devices.type)),
    ]
    logger.info("%s", "\n  ".join(lines))
    return config, spec


def _devices(session: Session) -> Devices:
    """Returns the devices to plan for.

    A single process plans for the job that the `slurm` keys describe, unless `parallel.device=cpu`.
    """
    config, world = session.config, session.world
    if world.size > 1 or config.parallel.device == "cpu":
        return Devices.here(world.device.type, world.size)
    gpus = config.slurm.gpus_per_node
    return Devices.here("cuda" if gpus else "cpu", config.slurm.nodes * max(gpus, 1))


def _unwritten(session: Session) -> CorpusSize:
    """Estimates the conversations that the target has yet to write. A self-written prompt counts as half its limit."""
    config, chat = session.config, session.chat

    def measure(poll: Poll) -> np.ndarray:
        prompts = read_conversations(config.prompt_sources(), config.data, chat.prompt, poll)
        return np.fromiter(map(len, prompts), np.int64)

    if config.generate.prompts:
        lengths = session.world.by_leader(measure)
        require(len(lengths), "There are no prompts to answer in generate.prompts.")
    else:
        lengths = np.full(config.generate.num_prompts, config.generate.max_prompt_tokens // 2)
    return CorpusSize.guessed(np.minimum(lengths, config.data.max_length), config.generate.max_new_tokens)


def _corpus(session: Session, unwritten: CorpusSize | None) -> tuple[Manifest | None, CorpusSize]:
    """Returns the corpus's manifest and size.

    There is no manifest if the target has yet to write some of the answers.
    """
    weights = [source.weight for source in session.config.answered_sources()]
    if unwritten and not weights:
        return None, unwritten

    def survey(poll: Poll) -> tuple[Manifest, CorpusSize]:
        with answered_corpus(session, poll) as corpus:
            return corpus.manifest, CorpusSize.of(corpus, weights)

    manifest, size = session.world.by_leader(survey)
    return (None, size.with_guessed(unwritten)) if unwritten else (manifest, size)


def _steps(session: Session, scale: Scale) -> tuple[int, int]:
    """Returns the number of steps in the whole run, and in one epoch."""
    config = session.config
    per_epoch = max(math.ceil(round(scale.corpus.rows_an_epoch) / config.train.global_batch_size), 1)
    steps = schedule_steps(config, scale, per_epoch, stored_steps(session))
    return min(steps, planned_steps(config, scale)) if config.train.minutes else steps, per_epoch


def _length(session: Session, scale: Scale, manifest: Manifest | None, per_token: int) -> str:
    if manifest is None:
        return (
            f"steps: known once there is data; feature cache: {gigabytes(per_token * 1e6)} for each million tokens. "
            f"The rest assumes {len(scale.corpus.lengths):,} answers of {scale.corpus.mean_answer:,.0f} tokens"
        )
    steps, per_epoch = _steps(session, scale)
    about = "about " if session.config.train.minutes else ""
    return (
        f"steps: {about}{steps:,} ({per_epoch:,} an epoch) over {len(scale.corpus.lengths):,} conversations; "
        f"feature cache: {gigabytes(per_token * (manifest.tokens - manifest.shared_tokens))}"
    )


def _time(session: Session, scale: Scale, spec: Spec, manifest: Manifest | None, unwritten: CorpusSize | None) -> str:
    config, corpus, error = session.config, scale.corpus, scale.devices.error
    steps, per_epoch = _steps(session, scale)
    epochs = steps / per_epoch
    held_out = manifest.held_out if manifest else round(config.data.held_out * len(corpus.lengths))
    prompts = min(math.inf if config.data.eval else held_out, config.eval.max_prompts or 256)
    parts = {
        "the target's pass": scale.reading_s * (min(epochs, 1) if would_cache(config, scale) else epochs),
        "the draft": epochs * corpus.rows_an_epoch * _row_flops(session, spec, corpus) / scale.devices.flops,
        "evaluation": scale.answering_s(int(prompts), config.eval.max_new_tokens, config.eval.batch_size),
    }
    if unwritten:
        answers = len(unwritten.lengths), round(unwritten.mean_answer), config.generate.batch_size
        parts = {"generation": scale.answering_s(*answers), **parts}
    minutes = (_START_AND_END_S + sum(parts.values())) / 60
    basis = f"from the work counted, at {scale.devices.flops / scale.devices.ranks / 1e12:.3g} TFLOP/s a rank"
    if config.train.minutes:
        return f"time: at most {config.train.minutes:g} minutes. The steps are {basis}, and may be off {error} times"
    shares = ", ".join(f"{part} {seconds / 60:,.1f}" for part, seconds in parts.items())
    return (
        f"time: about {minutes:,.1f} minutes ({shares}). That is {basis}, and may be off {error} times: "
        f"{minutes / error:,.1f} to {minutes * error:,.1f}. train.minutes sets a limit"
    )


def _row_flops(session: Session, spec: Spec, corpus: CorpusSize) -> float:
    method, table = training_method(session), torch.empty(spec.target_vocab_size, spec.hidden_size, device="meta")
    with torch.device("meta"):
        draft = method.draft_type(spec, torch.arange(spec.vocab_size))
    objective = method.objective(draft, EmbeddingAndHead(table, Head(table)), session.config.draft)
    return objective.cost(round(corpus.mean_length), round(corpus.mean_answer))


def _memory(session: Session, found: Estimate, target: TargetMemory) -> list[str]:
    return [
        f"checkpoint: {gigabytes(BYTES_PER_PARAMETER * found.draft_parameters)} each",
        f"host memory: {gigabytes(4 * found.draft_parameters)} for each rank's first weights, in fp32. The export "
        "needs about three times that, on one rank",
        f"memory per device: {gigabytes(found.peak)}, or {gigabytes(found.peak_from_cache)} from a cache",
        *(f"  {part}: {gigabytes(size)}" for part, size in found.held.items()),
        "  and the largest of",
        *(f"    {part}: {gigabytes(size)}" for part, size in found.in_turn.items()),
        _decoding(target) if session.backend.reader.loads_layers else _IN_VLLM,
        "These are tensors only. Leave about 3 GB more for the runtime and its allocator.",
    ]


def _shown(value: object) -> str:
    """Formats a value as it is typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _decoding(memory: TargetMemory) -> str:
    """Describes the KV cache. The decoder takes it from the free memory, so only the size of a token is known."""
    return (
        f"KV cache in generation and evaluation: {gigabytes(1000 * memory.cached_token())} for each 1,000 tokens. "
        f"The decoder runs up to {MOST_SLOTS[memory.device_type]} answers at once, as the free memory allows"
    )
