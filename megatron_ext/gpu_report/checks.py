"""The GPU tests that need no process group. Each takes a device type, raises if it fails, and returns its figures."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megatron_ext.gpu_report import made_up
from megatron_ext.gpu_report.cases import gradient_difference, seconds
from megatron_ext.gpu_report.contestants import Ours
from megatron_ext.gpu_report.part import Journal, at_most
from megatron_ext.gpu_report.summary import PATHS
from megatron_ext.kernels.launch import Launch, watch_launches
from megatron_ext.monitoring.statistics import l2_norm
from megatron_ext.monitoring.straggler import StragglerDetector

Figures = dict[str, Any]
_GRADIENT_LIMITS = {"float32": 1e-4, "bfloat16": 0.05, "float16": 0.01}
_LOSS_SCALE, _DEPTH = 256.0, 4


def describe_device(journal: Journal) -> None:
    with journal.step("device") as result:
        result.update(name="cpu", cpu_cores=len(os.sched_getaffinity(0)), torch_cuda=torch.version.cuda)
        if torch.cuda.is_available():
            gpu = torch.cuda.get_device_properties(0)
            result.update(name=gpu.name, capability=f"{gpu.major}.{gpu.minor}", count=torch.cuda.device_count())
            result["free_gb"], result["total_gb"] = (round(size / 1e9, 1) for size in torch.cuda.mem_get_info())
    if not torch.cuda.is_available():
        return
    with journal.step("a large bf16 product") as result:  # What this card can do at best, to read the others by.
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
        result["tflops"] = round(2 * 8192**3 / min(seconds(lambda: matrix @ matrix, "cuda") for _ in range(20)) / 1e12)
    with journal.step("libraries") as result:
        result.update(cudnn=torch.backends.cudnn.version(), nccl=torch.cuda.nccl.version())
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version,power.limit", "--format=csv,noheader"]
            result["driver"] = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.splitlines()


def gradient_is_the_cpus(device: str, kernels: str, dtype: str) -> Figures:
    """On ragged conversations in several chunks, against the torch path in fp32 on the CPU, in one chunk."""
    lengths, chunk_rows = ((601, 2, 37), 700) if device == "cuda" else ((21, 2), 40)
    case = made_up.random_case(made_up.TINY, "cpu", torch.float32)
    conversations = made_up.random_conversations(case, lengths)
    reference = Ours(case, _DEPTH, "torch")
    tested = Ours(replace(case, device=device, dtype=getattr(torch, dtype)), _DEPTH, kernels, chunk_rows)
    launches: list[Launch] = []
    with watch_launches(launches.append):
        for ours in (reference, tested):
            ours.module(ours.prepare(conversations), _LOSS_SCALE).loss.backward()
    if bool(launches) != (kernels == "triton"):
        raise AssertionError(f"draft.kernels={kernels} launched {len(launches)} Triton kernels.")
    return at_most(gradient_difference(tested.gradient(), reference.gradient()), _GRADIENT_LIMITS[dtype])


def nothing_waits_for_the_gpu(device: str, kernels: str) -> Figures:
    """In the draft's step, the parameter norm and the straggler detector's timers."""
    case = made_up.random_case(made_up.TINY, device, torch.bfloat16)
    ours, detector = Ours(case, _DEPTH, kernels), StragglerDetector(device)
    batches = ours.batches(made_up.random_conversations(case, [99]))
    ours.step(batches)  # Loading a kernel for the first time may wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with detector.section("draft"):
            ours.step(batches)
            l2_norm(ours.module.parameters())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    timed = detector.report().ranks[0].seconds["draft"]
    if not timed > 0:
        raise AssertionError(f"The detector timed the step at {timed} s.")
    return {"ms": round(1e3 * timed, 2)}


def norm_of_a_large_tensor(device: str, dtype: str) -> Figures:
    tensor = (torch.rand(100_000_000 if device == "cuda" else 100_000, device=device) + 1).to(getattr(torch, dtype))
    return at_most(abs(l2_norm([tensor]).item() / tensor.double().norm().item() - 1), 1e-5)


# A faulty kernel can spoil the CUDA context for all that follows it, so Triton's checks come last.
CHECKS: dict[str, Callable[[str], Figures]] = {
    f"norm of a large {dtype} tensor": partial(norm_of_a_large_tensor, dtype=dtype)
    for dtype in (*_GRADIENT_LIMITS, "float64")
}
for _kernels in PATHS:
    for _dtype in _GRADIENT_LIMITS:
        CHECKS[f"{_kernels} gradient in {_dtype}"] = partial(gradient_is_the_cpus, kernels=_kernels, dtype=_dtype)
    CHECKS[f"{_kernels} step never waits"] = partial(nothing_waits_for_the_gpu, kernels=_kernels)


def run_gpu_tests(journal: Journal) -> None:
    device = made_up.device_type()
    for name, check in CHECKS.items():
        if device == "cpu" and name.endswith("never waits"):
            journal.skip(name, "there is no GPU to wait for")
            continue
        with journal.step(name) as result:
            result.update(check(device))
