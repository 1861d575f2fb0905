"""Converts a head to and from a model's stored tensors: their names, separate or fused experts, and FP8."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron_ext.errors import UserError, require
from megatron_ext.mtp.families import text_part
from megatron_ext.mtp.fp8 import FP8, SCALE_NAMES, block_of, dequantise, quantise
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.spec import Fp8, MtpSpec

_ROUTER_BIAS = "layer.mlp.gate.e_score_correction_bias"
_THE_TARGETS = ("embed_tokens.", "shared_head.head.", "rotary_emb.")
"""Some files hold copies of these beside the head. The engines ignore them and use the target's."""
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class _Piece:
    """One tensor in the files, and the part of a weight that it is."""

    name: str
    weight: str
    index: tuple[Any, ...] = ()


def skeleton(spec: MtpSpec) -> MtpDraft:
    """Returns a draft on the meta device, which has shapes but no weights."""
    with torch.device("meta"):
        return MtpDraft(spec, torch.empty(0))


def head_names(spec: MtpSpec, names: Collection[str]) -> list[str]:
    """Returns the names of the model's tensors that belong to its MTP head."""
    starts = tuple(spec.family.prefixes(spec.target_layers).values()) + ("mtp.",) * spec.family.is_qwen
    return sorted(name for name in names if name.startswith(starts) and not any(part in name for part in _THE_TARGETS))


def require_whole_head(spec: MtpSpec, names: Collection[str], model: str) -> None:
    """Checks the `head_names`, which reveal a head of another kind, or a quantisation other than FP8."""
    expected = {piece.name for piece in _pieces(skeleton(spec), _is_fused(names))} | {*_router_bias_names(spec)}
    unknown = sorted(set(names) - expected - {name + scale for name in expected for scale in SCALE_NAMES})
    require(
        not unknown,
        f"The MTP head of {model} has {len(unknown)} tensors that a {spec.family.title} head, plain or in FP8, "
        f"doesn't, such as {unknown[:3]}. If it is quantised otherwise, name the unquantised or the FP8 model.",
    )
    lacking = sorted(expected - set(names))
    require(
        not lacking, f"The MTP head of {model} lacks {len(lacking)} tensors, such as {lacking[:3]}. Fetch it again."
    )


def fp8_formats(spec: MtpSpec, tensors: dict[str, Tensor], model: str) -> dict[str, dict[str, Any]]:
    """Returns the value of `MtpSpec.fp8`. It reads only the tensors' shapes and dtypes."""
    pieces = _pieces(skeleton(spec), _is_fused(tensors))
    formats = {piece.weight: _format(spec, piece.name, tensors, model) for piece in pieces}
    return {weight: asdict(found) for weight, found in formats.items() if found}


def from_tensors(spec: MtpSpec, tensors: dict[str, Tensor], model: str) -> MtpDraft:
    """Builds a draft in fp32 from all the tensors of a head."""
    empty = skeleton(spec)
    weights = {name: torch.empty(weight.shape) for name, weight in empty.state_dict().items()}
    for piece in _pieces(empty, _is_fused(tensors)):
        place = weights[piece.weight][piece.index]
        place.copy_(_value(spec, piece.name, place.shape, tensors, model))
    bias = None
    for name in _router_bias_names(spec):
        bias = _value(spec, name, empty.layer.mlp.gate.weight.shape[:1], tensors, model).tolist()
    spec = replace(spec, router_bias=bias, fp8=fp8_formats(spec, tensors, model))
    return MtpDraft.from_weights(spec, torch.arange(spec.vocab_size), weights)


def to_tensors(draft: MtpDraft, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors to store. Experts are stored separately, which every engine reads for every family."""
    spec, weights = draft.spec, draft.state_dict()
    in_powers_of_two = quantisation_of(spec.config).get("scale_fmt") == "ue8m0"
    tensors = {name: draft.layer.mlp.gate.e_score_correction_bias.clone() for name in _router_bias_names(spec)}
    for piece in _pieces(draft, is_fused=False):
        weight = weights[piece.weight][piece.index].cpu()
        if piece.weight in spec.fp8:
            wanted = Fp8(**spec.fp8[piece.weight])
            tensors[piece.name], tensors[piece.name + wanted.scale_name] = quantise(
                weight, wanted.block, in_powers_of_two
            )
        else:
            tensors[piece.name] = weight.to(dtype, copy=True)
    return tensors


def quantisation_of(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("quantization_config") or text_part(config).get("quantization_config") or {}


def _value(spec: MtpSpec, name: str, shape: torch.Size, tensors: dict[str, Tensor], model: str) -> Tensor:
    stored, what = tensors[name], f"{name} of {model}"
    require(stored.shape == shape, f"{what} is {list(stored.shape)}, and should be {list(shape)}. Fetch it again.")
    if found := _format(spec, name, tensors, model):
        stored = dequantise(stored, tensors[name + found.scale_name], found.block)
    require(stored.isfinite().all(), f"{what} is not finite. Fetch it again.")
    return stored


def _format(spec: MtpSpec, name: str, tensors: dict[str, Tensor], model: str) -> Fp8 | None:
    """Returns the tensor's FP8 format, or None if it is not quantised."""
    stored, scale_name = tensors[name], next((scale for scale in SCALE_NAMES if name + scale in tensors), None)
    if stored.dtype in _PLAIN_TYPES and scale_name is None:
        return None
    if stored.dtype == FP8 and stored.ndim == 2 and scale_name:
        block = block_of(stored.shape, tensors[name + scale_name].shape, _declared_block(spec))
        if block:
            return Fp8(scale_name, block)
    raise UserError(
        f"{name} of {model} is in {stored.dtype}, and is neither plain nor FP8 with a scale for each block or row. "
        "Name the unquantised model."
    )


def _declared_block(spec: MtpSpec) -> list[int] | None:
    """Returns the block size from DeepSeek's quantisation config, or else from compressed-tensors'."""
    quantisation = quantisation_of(spec.config)
    groups = (quantisation.get("config_groups") or {}).values()
    blocks = [quantisation.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
    return next(filter(None, blocks), None)


def _is_fused(names: Collection[str]) -> bool:
    return any(name.endswith("experts.gate_up_proj") for name in names)


def _pieces(draft: MtpDraft, is_fused: bool) -> Iterator[_Piece]:
    for weight, tensor in draft.state_dict().items():
        name = _stored_name(draft.spec, weight)
        if tensor.ndim < 3 or is_fused:
            yield _Piece(name, weight)
            continue
        experts, _, kind = name.rpartition(".")
        half = tensor.shape[1] // 2
        parts = {"gate_proj": slice(half), "up_proj": slice(half, None)} if kind == "gate_up_proj" else {kind: ...}
        for expert in range(len(tensor)):
            for part, rows in parts.items():
                yield _Piece(f"{experts}.{expert}.{part}.weight", weight, (expert, rows))


def _router_bias_names(spec: MtpSpec) -> list[str]:
    return [_stored_name(spec, _ROUTER_BIAS)] if skeleton(spec).has_router_bias else []


def _stored_name(spec: MtpSpec, weight: str) -> str:
    module, _, rest = weight.partition(".")
    return spec.family.prefixes(spec.target_layers)[f"{module}."] + rest
