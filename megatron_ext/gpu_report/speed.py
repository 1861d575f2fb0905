"""Times both kernel paths for comparison with the peers, at Llama-3.1-8B shapes, or at tiny ones on a CPU.

All trainers compute the paper's objective, with every chain unrolled in full, since no peer can end one early.
"""

import gc
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from megatron_ext.config import Config
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.features.live import compute_features
from megatron_ext.files import staging
from megatron_ext.gpu_report import made_up
from megatron_ext.gpu_report.cases import Conversation, gradient_difference, seconds
from megatron_ext.gpu_report.contestants import Contestant, Ours
from megatron_ext.gpu_report.part import Journal, at_most
from megatron_ext.gpu_report.summary import LONG, SHORT
from megatron_ext.run.session import open_session
from megatron_ext.target.loading import random_target
from megatron_ext.target.model import Target


@dataclass(frozen=True)
class Size:
    """The shapes to time, and the number of rounds."""

    spec: Eagle3Spec
    target_layers: int
    depth: int
    dtype: torch.dtype
    lengths: dict[str, list[int]]
    warm_ups: int
    rounds: int
    gradient_limit: float
    """The largest gradient difference that rounding in `dtype` explains."""


SIZES = {
    "cuda": Size(made_up.LLAMA_8B, 32, 7, torch.bfloat16, {LONG: [4096] * 2, SHORT: [500] * 16}, 2, 7, 0.1),
    "cpu": Size(made_up.TINY, 4, 3, torch.float32, {LONG: [24] * 2, SHORT: [8] * 3}, 1, 1, 1e-4),
}


def time_ours(journal: Journal) -> None:
    """Times our step on the kernel path that the part is named for."""
    with open_session(Config()) as session:  # A session applies a real run's allocator and attention settings.
        _time_ours(journal, session.world.device.type)


def _time_ours(journal: Journal, device: str) -> None:
    size = SIZES[device]
    case = made_up.random_case(size.spec, device, size.dtype)
    ours = Ours(case, size.depth, journal.part)
    packs = {name: made_up.random_conversations(case, lengths) for name, lengths in size.lengths.items()}
    with journal.step(f"draft, {LONG}") as result:
        time_draft(journal, result, ours, packs[LONG], "together")
    with journal.step(f"draft, {SHORT}") as result:
        result.update(timed(partial(ours.step, ours.batches(packs[SHORT])), size.lengths[SHORT]))
    config = made_up.target_config(size.spec, size.target_layers)
    target = random_target(config, torch.device(device), size.dtype, size.spec.taps, journal.part)
    for name, pack in packs.items():
        batch = ours.prepare(pack)
        with journal.step(f"target, {name}") as result:
            result.update(timed(partial(compute_features, target, batch), size.lengths[name]))
            result.update(attention=target.mode.attention, fused_modules=len(target.mode.fusions))
        with journal.step(f"both, {name}") as result:
            result.update(timed(partial(_online_step, target, ours, batch), size.lengths[name]))
    if journal.part == "torch":
        with journal.step("target, new lengths") as result:
            result.update(_with_and_without_cudnn(target, size.lengths[SHORT][0]))


def _with_and_without_cudnn(target: Target, length: int) -> dict[str, float]:
    """Times one pass with cuDNN's attention and one without, on new lengths, for each of which cuDNN makes a plan."""
    times = {}
    for enabled in (True, False):  # Real runs turn cuDNN's attention off.
        torch.backends.cuda.enable_cudnn_sdp(enabled)
        lengths = [length + 1 + 2 * index + enabled for index in range(4)]
        tokens = torch.zeros(sum(lengths), dtype=torch.long, device=target.device)
        taken = seconds(partial(target.read, tokens, lengths), target.device.type)
        times["ms_with_cudnn" if enabled else "ms"] = round(1e3 * taken, 2)
    return times


def _online_step(target: Target, ours: Ours, batch: Any) -> None:
    ours.step([replace(batch, features=compute_features(target, batch))])


def time_draft(
    journal: Journal, result: dict[str, Any], contestant: Contestant, pack: Sequence[Conversation], batching: str
) -> None:
    """Times the contestant's step, and compares its gradient with our torch path's."""
    lengths = [len(one.tokens) for one in pack]
    result.update(timed(partial(contestant.step, contestant.batches(pack, batching)), lengths))
    reference = journal.scratch / "gradient.safetensors"
    if journal.part == "torch":
        with staging(reference) as staged:
            save_file({name: grad.contiguous().cpu() for name, grad in contestant.gradient().items()}, staged)
    elif reference.exists():
        difference = result["gradient_difference"] = gradient_difference(contestant.gradient(), load_file(reference))
        if isinstance(contestant, Ours):
            at_most(difference, SIZES[contestant.case.device].gradient_limit)


def timed(work: Callable[[], object], lengths: Sequence[int]) -> dict[str, Any]:
    device = made_up.device_type()
    size = SIZES[device]
    gc.collect()  # This frees whatever a failed earlier step left.
    torch.cuda.empty_cache()
    first, *_ = [seconds(work, device) for _ in range(size.warm_ups)]
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [seconds(work, device) for _ in range(size.rounds)]
    median = statistics.median(times)
    return {
        "tokens": f"{len(lengths)} x {lengths[0]}",
        "ms": round(1e3 * median, 2),
        "range_ms": [round(1e3 * min(times), 2), round(1e3 * max(times), 2)],
        "tokens_per_s": round(sum(lengths) / median),
        "first_call_s": round(first, 1),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2) if device == "cuda" else None,
    }
