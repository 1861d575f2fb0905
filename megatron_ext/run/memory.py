"""The memory that training needs on each device, from the target's config and the draft's shape."""

from dataclasses import dataclass

import torch

from megatron_ext.config import Config
from megatron_ext.drafting.spec import Spec
from megatron_ext.features.cache import bytes_per_token
from megatron_ext.methods import METHODS
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.memory import TargetMemory
from megatron_ext.target.size import measure
from megatron_ext.training.checkpoint import BYTES_PER_PARAMETER

_TARGET_LAYERS, _TARGET_ACTIVATIONS = "target's layers", "target's activations"
_KEPT, _FP8_COPY = "shared prefixes", "target's layers in FP8"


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
        unloaded = (_TARGET_LAYERS, _FP8_COPY, _KEPT)
        return sum(size for part, size in self.held.items() if part not in unloaded) + passing


def estimate(
    config: Config,
    files: TargetFiles,
    spec: Spec,
    device_type: str,
    ranks: int,
    loads_layers: bool = True,
    kept_tokens: int = 0,
) -> Estimate:
    """Estimates the memory of training.

    `kept_tokens` counts the tokens of shared prefixes that the target keeps cached.
    """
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
    if loads_layers and kept_tokens:
        states = bytes_per_token(len(spec.taps), spec.hidden_size, files.dtype(device_type))
        held[_KEPT] = kept_tokens * (TargetMemory(files, device_type).cached_token() + states)
    if loads_layers and config.target.fp8 is True:
        held[_FP8_COPY] = size.quantisable
    if not loads_layers:
        del in_turn[_TARGET_ACTIVATIONS]
    if device_type == "cpu":  # A save is staged in host memory, while training goes on.
        held["a save"] = BYTES_PER_PARAMETER * parameters // _state_sharers(config, ranks)
    return Estimate(parameters, held, in_turn)


def _state_bytes(config: Config, item: int, ranks: int) -> float:
    """Returns the bytes of training state for each parameter.

    At its peak, a layout holds a whole weight and two whole fp32 gradients during a micro-batch.
    """
    precision = config.precision
    moments = sum(4 if dtype == "fp32" else 2 for dtype in (precision.exp_avg_dtype, precision.exp_avg_sq_dtype))
    master = 4 if item < 4 or config.parallel.name == "fsdp" else 0
    return item + 8 + (master + moments) / _state_sharers(config, ranks)


def _state_sharers(config: Config, ranks: int) -> int:
    return 1 if config.parallel.name == "ddp" else ranks
