"""The speeds that a device reaches in a transformer's pass: a fraction of its data sheet's, or else measured."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch.nn.functional import linear, rms_norm

from megatron_ext.hardware.cards import Card, recognise
from megatron_ext.hardware.config import PlanConfig

# These were fitted on an H100 at Qwen3-8B's shapes, and are assumed for every card.
_BANDWIDTH_REACHED = 0.815
_BF16_REACHED, _FP8_REACHED = 0.61, 0.49
_GPU_LAYER_S = 70e-6
_EXCHANGE_S = 20e-6
"""The assumed time of a layer's two small all-reduces in tensor parallelism."""
_SMALL_OPERATIONS_A_LAYER = 40


@dataclass(frozen=True)
class Rates:
    """What one device reaches, or several that share each layer."""

    name: str
    bytes_per_s: float
    flops: float
    fp8_flops: float
    """The FLOP/s with weights of one byte. A device with no FP8 has its usual rate here."""
    layer_s: float
    """The time of a layer's small kernels, which doesn't depend on its sizes."""

    @classmethod
    def of(cls, card: Card) -> Self:
        flops = _BF16_REACHED * card.bf16_tflops * 1e12
        fp8_flops = _FP8_REACHED * card.fp8_tflops * 1e12 if card.fp8_tflops else flops
        return cls(card.name, _BANDWIDTH_REACHED * card.bandwidth_gb_s * 1e9, flops, fp8_flops, _GPU_LAYER_S)

    def tensor_parallel(self, devices: int) -> Self:
        if devices == 1:
            return self
        return replace(
            self,
            name=f"{devices} x {self.name}",
            bytes_per_s=devices * self.bytes_per_s,
            flops=devices * self.flops,
            fp8_flops=devices * self.fp8_flops,
            layer_s=self.layer_s + _EXCHANGE_S,
        )


def planned_card(plan: PlanConfig, device: torch.device) -> Card | None:
    """Returns the card that `plan.gpu` names, or else the one that `device` is, if it is a known one."""
    if plan.gpu or device.type != "cuda":
        return plan.named_card()
    return recognise(torch.cuda.get_device_name(device), plan.known_cards().values())


def planned_rates(plan: PlanConfig, device: torch.device, dtype: torch.dtype) -> Rates:
    """Returns the planned card's rates. Without such a card, `device` is measured in `dtype`."""
    card = planned_card(plan, device)
    return Rates.of(card) if card else measured_rates(device, dtype)


@functools.cache
def measured_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """Measures a device in about a second, with 300 MB. A CPU is measured with the threads that torch has now."""
    on_gpu = device.type == "cuda"
    width = 4096 if on_gpu else 1024
    weights = torch.ones(2**28 // (width * dtype.itemsize), width, dtype=dtype, device=device)  # Larger than a cache.
    square, token = weights[:width], weights[:1]
    tokens = weights[: width if on_gpu else 256]
    bytes_per_s = weights.nbytes / _least_seconds(lambda: linear(token, weights), device)
    flops = 2 * len(tokens) * square.numel() / _least_seconds(lambda: linear(tokens, square), device)
    if on_gpu:
        return Rates(torch.cuda.get_device_name(device), bytes_per_s, flops, flops, _GPU_LAYER_S)
    small_s = _least_seconds(lambda: rms_norm(token, [width]), device)
    return Rates("cpu", bytes_per_s, flops, flops, _SMALL_OPERATIONS_A_LAYER * small_s)


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the fastest of up to ten calls, which is the one that other processes disturbed least."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.3):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
