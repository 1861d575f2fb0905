"""Turns `draft.kernels` into the path that every rank takes."""

import logging
from collections.abc import Callable, Sequence

import torch

from megatron_ext.errors import require
from megatron_ext.kernels.fused_attention import HEAD_DIMS
from megatron_ext.kernels.launch import INTERPRETED
from megatron_ext.kernels.trial import TOLERANCES, Sizes, Trial, run_trial

logger = logging.getLogger(__name__)


def choose_kernels(
    setting: str,
    sizes: Sizes,
    loss: str,
    dtype: torch.dtype,
    device: torch.device,
    gather: Callable[[Trial], Sequence[Trial]] = lambda own: [own],
) -> str:
    """Returns `triton` or `torch`. Every rank must call it, and `gather` must give each of them all the trials."""
    if setting == "torch" or (setting == "auto" and device.type == "cpu"):
        return "torch"
    require(
        device.type != "cpu" or INTERPRETED,
        "draft.kernels=triton needs a GPU. Set draft.kernels=auto, or start the run with TRITON_INTERPRET=1 in its "
        "environment to try the kernels on a CPU, slowly.",
    )
    if sizes.head_dim not in HEAD_DIMS:
        own = Trial(f"the head size, {sizes.head_dim}, is not a multiple of 8 up to {HEAD_DIMS[-1]}")
    elif dtype not in TOLERANCES:
        own = Trial(f"there are no kernels for {dtype}")
    else:
        own = run_trial(sizes, loss, dtype, device)
    return decide(setting, gather(own))


def decide(setting: str, trials: Sequence[Trial]) -> str:
    """Chooses a path from each rank's trial. A deterministic run ignores the timings, so it always chooses alike."""
    for rank, trial in enumerate(trials):
        if trial.fault:
            fault = f"on rank {rank} {trial.fault}" if len(trials) > 1 else trial.fault
            require(setting == "auto", f"draft.kernels=triton, but {fault}. Set draft.kernels=torch.")
            logger.warning("Kernels: torch, because %s.", fault)
            return "torch"
    # A step waits for its slowest rank.
    fused, plain = max(trial.triton_seconds for trial in trials), max(trial.torch_seconds for trial in trials)
    by_time = setting == "auto" and not torch.are_deterministic_algorithms_enabled()
    choice = "torch" if by_time and plain < fused else "triton"
    logger.info(
        "Kernels: %s. The two paths agree to %.1e, and a trial took %.1f ms with triton and %.1f ms with torch.",
        *(choice, max(trial.error for trial in trials), fused * 1e3, plain * 1e3),
    )
    return choice
