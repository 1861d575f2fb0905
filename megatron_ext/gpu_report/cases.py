"""The inputs that every timed trainer gets. A peer's environment imports this module, so it needs only torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Conversation:
    """Tokens with their loss mask and the target's features."""

    tokens: Tensor
    mask: Tensor
    aux_hidden_states: Tensor
    final: Tensor
    top: Tensor


@dataclass(frozen=True)
class Case:
    """An EAGLE-3 draft, with the target's embedding and head, and the device and dtype to train it in."""

    spec: dict[str, Any]
    """The fields of our `Eagle3Spec`."""
    config: dict[str, Any]
    """The same shape, as the `config.json` of an export."""
    weights: dict[str, Tensor]
    vocabulary: Tensor
    embedding: Tensor
    head: Tensor
    device: str
    dtype: torch.dtype

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)


def seconds(work: Callable[[], object], device: str) -> float:
    """Returns the wall time of `work`, including all that it queued on the device."""
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def gradient_difference(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Returns the largest relative difference in any weight's gradient. NaN propagates."""
    pairs = ((found[name].float(), grad.to(found[name].device).float()) for name, grad in expected.items())
    return float(torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max())
