"""The memory that training needs on each device, from the target's config and the draft's shape."""

from dataclasses import dataclass, replace

import torch

from megatron_ext.config import Config
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec, block_of
from megatron_ext.features.cache import bytes_per_token
from megatron_ext.methods import METHODS
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.memory import TargetMemory
from megatron_ext.target.size import measure
from megatron_ext.training.checkpoint import BYTES_PER_PARAMETER

_TARGET_LAYERS, _TARGET_ACTIVATIONS = "target's layers", "target's activations"
_TARGET_ENDS = "target's embedding and head"
_KEPT, _FP8_COPY = "shared prefixes", "target's layers in FP8"
_GOING_ON = 0.72
"""The fraction of a fair draft's chains that go on at each depth."""


@dataclass(frozen=True)
class Estimate:
    """The bytes on each device in training, by part, when features are computed live."""

    draft_parameters: int
    held: dict[str, int]
    in_turn: dict[str, int]
    """Parts that never exist at the same time."""

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    @property
    def from_cache(self) -> "Estimate":
        """The estimate when features are read from a cache, so that the target's layers are not loaded."""
        held = {part: size for part, size in self.held.items() if part not in (_TARGET_LAYERS, _FP8_COPY, _KEPT)}
        in_turn = {part: size for part, size in self.in_turn.items() if part != _TARGET_ACTIVATIONS}
        return Estimate(self.draft_parameters, held, in_turn)

    @property
    def at_peak(self) -> dict[str, int]:
        return self.held | dict([max(self.in_turn.items(), key=lambda part: part[1])])

    @property
    def of_target(self) -> dict[str, int]:
        """The parts that the target needs even when no draft is trained."""
        parts = self.held | self.in_turn
        return {part: parts[part] for part in (_TARGET_LAYERS, _TARGET_ENDS, _TARGET_ACTIVATIONS) if part in parts}


def estimate(
    config: Config,
    files: TargetFiles,
    spec: Spec,
    device_type: str,
    ranks: int,
    loads_layers: bool = True,
    kept_tokens: int = 0,
    longest_row: int | None = None,
    rows_a_step: int | None = None,
    anchored: float | None = None,
) -> Estimate:
    """Estimates the memory of training.

    `kept_tokens` counts the tokens of shared prefixes that the target keeps cached. `longest_row` is the corpus's.
    `anchored` is the fraction of tokens that the draft guesses from. Without it, the estimate is for the worst case, in
    which that is all of them and no chain ends early.
    """
    method = METHODS[config.draft.method]()
    size, target_item = measure(files), files.dtype(device_type).itemsize
    item = getattr(torch, config.precision.dtype_name(device_type)).itemsize
    draft = empty_draft(config, spec)
    parameters, head = (sum(w.numel() for w in part.parameters()) if part else 0 for part in (draft, draft.lm_head))
    longest = longest_row or config.data.max_length
    tokens = max(config.train.micro_batch_tokens, longest)
    if rows_a_step:  # A micro-batch holds no more than a whole step.
        tokens = min(tokens, rows_a_step * longest)
    layers = size.total - size.embedding_and_head
    if config.target.shard and ranks > 1:  # Its share, and what is gathered: two layers and its own two ends.
        layers = size.total // ranks + 2 * layers // size.layers + size.embedding_and_head
    if not loads_layers:
        layers = 0
    frozen = head if config.draft.freeze_head else 0
    with_muon = sum(matrix.numel() for matrix in muon_matrices(config, draft))
    state = _state_bytes(config, item, ranks, parameters - frozen, with_muon) + 2 * frozen * item
    batches = 3 if device_type == "cuda" else 1  # Served or cached, two more are copied to a GPU ahead of the step.
    held = {
        _TARGET_LAYERS: layers * target_item,
        _TARGET_ENDS: (size.embedding_and_head + head) * target_item,
        "draft, gradients and optimizer": state,
        "features": batches * tokens * bytes_per_token(len(spec.taps), spec.hidden_size, files.dtype(device_type)),
    }
    as_trained = config.draft if anchored is None else _as_usually_trained(config.draft, spec, anchored)
    in_turn = {
        _TARGET_ACTIVATIONS: TargetMemory(files, device_type).reading(tokens, longest, len(spec.taps)),
        "draft's activations": method.activation_bytes(spec, as_trained, tokens, item, device_type),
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


def empty_draft(config: Config, spec: Spec) -> Drafter:
    """Returns a draft of this shape on the meta device."""
    with torch.device("meta"):
        return METHODS[config.draft.method]().draft_type(spec, torch.arange(spec.vocab_size))


def muon_matrices(config: Config, draft: Drafter) -> list[torch.Tensor]:
    """Returns the parameters that Muon updates. AdamW updates the others."""
    if config.optimizer.name != "muon":
        return []
    in_heads = set(heads.parameters()) if (heads := draft.heads()) else set()
    return [weight for weight in draft.parameters() if weight.ndim == 2 and weight not in in_heads]


def _as_usually_trained(config: DraftConfig, spec: Spec, anchored: float) -> DraftConfig:
    """Returns settings whose worst case is the usual case of these: fewer chains, of their mean length."""
    config = replace(config, anchor_fraction=config.anchor_fraction * anchored)
    if block_of(spec) or not config.chain_top_k:
        return config
    depth = round(sum(_GOING_ON**done for done in range(config.guesses)))
    return replace(config, depth=depth, chunk_rows=max(config.chunk_rows // config.guesses, 1) * depth)


def _state_bytes(config: Config, item: int, ranks: int, trained: int, with_muon: int) -> int:
    """Returns the bytes of training state for `trained` parameters. Those `with_muon` have one moment, in fp32.

    At its peak, a layout holds a whole weight and two whole fp32 gradients during a micro-batch.
    """
    precision = config.precision
    moments = sum(4 if dtype == "fp32" else 2 for dtype in (precision.exp_avg_dtype, precision.exp_avg_sq_dtype))
    master = 4 if item < 4 or config.parallel.name == "fsdp" else 0
    shared = trained * master + (trained - with_muon) * moments + with_muon * 4
    return trained * (item + 8) + shared // _state_sharers(config, ranks)


def _state_sharers(config: Config, ranks: int) -> int:
    return 1 if config.parallel.name == "ddp" else ranks
