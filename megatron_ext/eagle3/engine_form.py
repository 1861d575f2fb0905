"""Adds two things to an export for SGLang, and removes them when a draft is read. Neither changes any result.

SGLang applies `fc` only to states that are wider than the embedding. So a draft with one tap asks for a second, which
`fc` multiplies by zero. And a further layer's first norm is `hidden_norm` to SGLang and `input_layernorm` to vLLM. Each
leaves the other's unused, so it is stored under both names.
"""

import torch
from torch import Tensor

from megatron_ext.eagle3.spec import Eagle3Spec

UNUSED_TAP = "megatron_eagle_unused_tap"


def unused_tap(spec: Eagle3Spec) -> int | None:
    """Returns the layer of the extra, unused hidden state that SGLang needs, or None.

    There is none with `norm_before_fc`, because that one norm spans all the hidden states.
    """
    if len(spec.taps) > 1 or spec.norm_before_fc:
        return None
    return spec.taps[0] - 1 or 2


def served_taps(spec: Eagle3Spec) -> list[int]:
    unused = unused_tap(spec)
    return sorted([*spec.taps, unused]) if unused else spec.taps


def with_additions(weights: dict[str, Tensor], spec: Eagle3Spec) -> dict[str, Tensor]:
    weights = weights | {twin: weights[norm].clone() for twin, norm in _twin_norms(spec).items()}
    if unused_tap(spec):
        fc = weights["fc.weight"]
        weights["fc.weight"] = torch.cat([fc * (tap in spec.taps) for tap in served_taps(spec)], 1)
        if spec.fc_norm:
            weights["fc_norm.1.weight"] = weights["fc_norm.0.weight"].clone()
    return weights


def without_additions(tensors: dict[str, Tensor], spec: Eagle3Spec, unused: int | None) -> dict[str, Tensor]:
    """Removes the export's additions. Anything that differs from them stays, and is later refused as unknown."""
    tensors = dict(tensors)
    for twin, norm in _twin_norms(spec).items():
        if twin in tensors and norm in tensors and torch.equal(tensors[twin], tensors[norm]):
            del tensors[twin]
    if unused and "fc.weight" in tensors:
        lower, upper = tensors["fc.weight"].tensor_split(2, -1)
        used, zeros = (upper, lower) if unused < spec.taps[0] else (lower, upper)
        if not zeros.any():
            tensors["fc.weight"] = used.contiguous()
            tensors.pop("fc_norm.1.weight", None)
    return tensors


def _twin_norms(spec: Eagle3Spec) -> dict[str, str]:
    return {f"{layer}.hidden_norm.weight": f"{layer}.input_layernorm.weight" for layer in spec.layer_names[1:]}
