"""The dry run: will it fit? It reads the model's config and tokenizer, and no weights."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_ext.config import Config
from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.prepare import prepare_corpus
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.spec import Spec
from megatron_ext.features.cache import bytes_per_token
from megatron_ext.files import gigabytes
from megatron_ext.methods import METHODS
from megatron_ext.run.drafts import warn_of_missing_lines
from megatron_ext.run.resolve import resolve
from megatron_ext.run.session import Session
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.memory import TargetMemory
from megatron_ext.target.size import measure
from megatron_ext.training.checkpoint import BYTES_PER_PARAMETER

logger = logging.getLogger(__name__)

_IN_VLLM = (
    "vLLM runs the target's layers, so their size and quantisation don't matter to the ranks. An engine that runs "
    "beside online training takes half of each GPU."
)
_TARGET_LAYERS, _TARGET_ACTIVATIONS = "target's layers", "target's activations"


@dataclass(frozen=True)
class Estimate:
    """The bytes on each device in training, by part, when features are computed live."""

    draft_parameters: int
    held: dict[str, int]
    in_turn: dict[str, int]
    """Parts that never exist at the same time."""

    @property
    def peak(self) -> int:
        return sum(self.held.values()) + max(self.in_turn.values())

    @property
    def peak_from_cache(self) -> int:
        passing = max(size for part, size in self.in_turn.items() if part != _TARGET_ACTIVATIONS)
        return sum(self.held.values()) - self.held[_TARGET_LAYERS] + passing


def estimate(
    config: Config, files: TargetFiles, spec: Spec, device_type: str, ranks: int, loads_layers: bool = True
) -> Estimate:
    method = METHODS[config.draft.method]()
    size, target_item = measure(files), files.dtype(device_type).itemsize
    item = getattr(torch, config.precision.dtype_name(device_type)).itemsize
    with torch.device("meta"):
        draft = method.draft_type(spec, torch.empty(0))
    parameters, head = (sum(w.numel() for w in part.parameters()) if part else 0 for part in (draft, draft.lm_head))
    tokens = max(config.train.micro_batch_tokens, config.data.max_length)
    layers = size.total - size.embedding_and_head
    if config.target.shard and ranks > 1:  # Its share, and what is gathered: two layers and its own two ends.
        layers = size.total // ranks + 2 * layers // size.layers + size.embedding_and_head
    if not loads_layers:
        layers = 0
    frozen = head if config.draft.freeze_head else 0
    state = round((parameters - frozen) * _state_bytes(config, item, ranks)) + 2 * frozen * item
    batches = 3 if device_type == "cuda" else 1  # Served or cached, two more are copied to a GPU ahead of the step.
    held = {
        _TARGET_LAYERS: layers * target_item,
        "target's embedding and head": (size.embedding_and_head + head) * target_item,
        "draft, gradients and optimizer": state,
        "features": batches * tokens * bytes_per_token(len(spec.taps), spec.hidden_size, files.dtype(device_type)),
    }
    in_turn = {
        _TARGET_ACTIVATIONS: TargetMemory(files, device_type).reading(tokens, config.data.max_length, len(spec.taps)),
        "draft's activations": method.activation_bytes(spec, config.draft, tokens, item, device_type),
    }
    if not loads_layers:
        del in_turn[_TARGET_ACTIVATIONS]
    if device_type == "cpu":  # A save is staged in host memory, while training goes on.
        held["a save"] = BYTES_PER_PARAMETER * parameters // _state_sharers(config, ranks)
    return Estimate(parameters, held, in_turn)


def _state_bytes(config: Config, item: int, ranks: int) -> float:
    """For each parameter. At most, a layout holds a whole weight and two whole fp32 gradients during a micro-batch."""
    precision = config.precision
    moments = sum(4 if dtype == "fp32" else 2 for dtype in (precision.exp_avg_dtype, precision.exp_avg_sq_dtype))
    master = 4 if item < 4 or config.parallel.name == "fsdp" else 0
    return item + 8 + (master + moments) / _state_sharers(config, ranks)


def _state_sharers(config: Config, ranks: int) -> int:
    return 1 if config.parallel.name == "ddp" else ranks


def dry_run(session: Session) -> None:
    """Alone, it plans for the job that the `slurm` keys describe, unless `parallel.device=cpu`."""
    config, files, world = session.config, session.files, session.world
    device_type, ranks = world.device.type, world.size
    if world.size == 1 and config.parallel.device != "cpu":
        gpus = config.slurm.gpus_per_node
        device_type, ranks = "cuda" if gpus else "cpu", config.slurm.nodes * max(gpus, 1)
    spec = resolve(session)
    warn_of_missing_lines(session, spec)
    config, loads_layers = session.config, session.backend.reader.loads_layers
    found = estimate(config, files, spec, device_type, ranks, loads_layers)
    per_token = bytes_per_token(len(spec.taps), spec.hidden_size, files.dtype(device_type))
    lines = [
        f"Dry run for {ranks} x {device_type} (slurm.nodes, slurm.gpus_per_node and parallel.device change that)",
        f"parameters: target {measure(files).total:,}, draft {found.draft_parameters:,}",
        world.by_leader(lambda _: _length(session, per_token)),
        f"checkpoint: {gigabytes(BYTES_PER_PARAMETER * found.draft_parameters)} each",
        f"memory per device: {gigabytes(found.peak)}, or {gigabytes(found.peak_from_cache)} from a cache",
        *(f"  {part}: {gigabytes(size)}" for part, size in found.held.items()),
        "  and the largest of",
        *(f"    {part}: {gigabytes(size)}" for part, size in found.in_turn.items()),
        *(_decoding(session, TargetMemory(files, device_type), len(spec.taps)) if loads_layers else [_IN_VLLM]),
        "These are tensors only. Leave about 3 GB more for the runtime and its allocator.",
    ]
    logger.info("%s", "\n  ".join(lines))


def _decoding(session: Session, memory: TargetMemory, taps: int) -> Iterator[str]:
    """What a batch holds besides the weights. Every row is as long as the longest."""
    config, stages = session.config, []
    if config.trains_on_generated and session.backend.writer.loads_layers:
        stages.append(("generation", config.generate.batch_size, config.generate.max_new_tokens, 0))
    if config.data.eval:
        stages.append(("evaluation", config.eval.batch_size, config.eval.max_new_tokens, taps))
    for stage, rows, tokens, kept in stages:
        answers, prompts = tokens * memory.cached_token(), 1000 * (memory.cached_token() + memory.per_token(kept))
        yield (
            f"KV cache in {stage}: {gigabytes(rows * answers)} for {rows} answers of {tokens:,} tokens, and "
            f"{gigabytes(rows * prompts)} more, with activations, for each 1,000 tokens of the longest prompt"
        )


def _length(session: Session, per_token: int) -> str:
    config, sources = session.config, session.config.data.train_sources()
    if config.trains_on_generated:
        return f"steps: known once there is data; feature cache: {gigabytes(per_token * 1e6)} for each million tokens"
    with TemporaryDirectory() as scratch:
        corpus = Corpus(prepare_corpus(sources, session.chat, config.data, Path(scratch), lambda: None))
    order = Order(corpus.sources, [source.weight for source in sources], config.train.global_batch_size, 0)
    return (
        f"steps: {config.train.total_steps(order.steps_per_epoch):,} ({order.steps_per_epoch:,} an epoch) over "
        f"{len(corpus):,} conversations; feature cache: {gigabytes(per_token * corpus.manifest.tokens)}"
    )
