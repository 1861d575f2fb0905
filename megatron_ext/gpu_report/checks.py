"""The GPU tests that need no process group. Each takes a device type, raises if it fails, and returns its figures."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Objective
from megatron_ext.drafting.uploads import stage
from megatron_ext.features.batch import Batch
from megatron_ext.gpu_report import made_up
from megatron_ext.gpu_report.cases import gradient_difference, seconds
from megatron_ext.gpu_report.contestants import Ours, plan_batch
from megatron_ext.gpu_report.part import Journal, at_most
from megatron_ext.gpu_report.summary import PATHS
from megatron_ext.gpu_report.workload import chains_going_on
from megatron_ext.kernels.launch import Launch, watch_launches
from megatron_ext.methods import METHODS
from megatron_ext.monitoring.statistics import l2_norm
from megatron_ext.monitoring.straggler import StragglerDetector
from megatron_ext.recipes.overrides import load_config
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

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
    # This measures the card's peak rate, against which to read the other timings.
    with journal.step("a large bf16 product") as result:
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
        result["tflops"] = round(2 * 8192**3 / min(seconds(lambda: matrix @ matrix, "cuda") for _ in range(20)) / 1e12)
    with journal.step("libraries") as result:
        result.update(cudnn=torch.backends.cudnn.version(), nccl=torch.cuda.nccl.version())
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version,power.limit", "--format=csv,noheader"]
            result["driver"] = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.splitlines()


def gradient_is_the_cpus(device: str, kernels: str, dtype: str) -> Figures:
    """Compares the gradient on ragged conversations in several chunks with the CPU's, in fp32 and one chunk."""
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


def default_step(method: str, kernels: str, device: str) -> tuple[Objective, Batch]:
    """Returns a tiny bf16 draft's objective and a batch, with a default run's loss, ended chains, norms and window."""
    draft_config = load_config([f"draft={method}"]).draft
    config = replace(draft_config, kernels=kernels, depth=_DEPTH, chunk_rows=DraftConfig.chunk_rows)
    kind, spec = METHODS[method](), replace(made_up.DEFAULT_SHAPES[method], window=64)
    case = made_up.random_case(made_up.TINY, device, torch.bfloat16)
    (conversation,) = made_up.random_conversations(case, [99])
    draft = kind.draft_type(spec, torch.arange(spec.vocab_size)).to(device, case.dtype)
    with chains_going_on():
        objective = kind.objective(draft, EmbeddingAndHead(case.embedding, Head(case.head)), config)
    return objective, plan_batch(objective, [conversation], case)


def waits_only_to_end_chains(device: str, method: str, kernels: str) -> Figures:
    """Checks that a default step syncs once between two depths, and that the parameter norm and timers never do."""
    objective, batch = default_step(method, kernels, device)
    detector = StragglerDetector(device)
    objective(batch).loss.backward()  # Loading a kernel for the first time may wait.
    with _reporting_waits() as waits, detector.section("draft"):
        objective(batch).loss.backward()
        l2_norm(objective.parameters())
    if len(waits) != _DEPTH - 1:
        raise AssertionError(f"A step of {_DEPTH} depths waited {len(waits)} times: {waits}")
    timed = detector.report().ranks[0].seconds["draft"]
    if not timed > 0:
        raise AssertionError(f"The detector timed the step at {timed} s.")
    return {"waits": len(waits), "ms": round(1e3 * timed, 2)}


@contextmanager
def _reporting_waits() -> Iterator[list[str]]:
    """Yields a list that, when the block ends, has the source line of each call that waited for the GPU."""
    waits: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]


def uploads_spare_queued_work(device: str) -> Figures:
    """Checks that an upload can't overwrite a freed tensor that queued kernels have yet to read."""
    place, busy, sums = torch.device(device), torch.randn(8192, 8192, dtype=torch.bfloat16, device=device), []
    for number in range(8):
        uploaded = stage(torch.full((1 << 22,), number), place)
        for _ in range(20):
            busy @ busy
        sums.append(uploaded.to(place, non_blocking=True).sum())
        del uploaded
    found = (torch.stack(sums) / (1 << 22)).tolist()
    if found != list(range(8)):
        raise AssertionError(f"Tensors filled with 0 to 7 were read as {found}.")
    return {}


def norm_of_a_large_tensor(device: str, dtype: str) -> Figures:
    tensor = (torch.rand(100_000_000 if device == "cuda" else 100_000, device=device) + 1).to(getattr(torch, dtype))
    return at_most(abs(l2_norm([tensor]).item() / tensor.double().norm().item() - 1), 1e-5)


# A faulty kernel can spoil the CUDA context for all that follows it, so Triton's checks come last.
CHECKS: dict[str, Callable[[str], Figures]] = {
    f"norm of a large {dtype} tensor": partial(norm_of_a_large_tensor, dtype=dtype)
    for dtype in (*_GRADIENT_LIMITS, "float64")
}
CHECKS["an upload waits for queued work"] = uploads_spare_queued_work
for _kernels in PATHS:
    for _dtype in _GRADIENT_LIMITS:
        CHECKS[f"{_kernels} gradient in {_dtype}"] = partial(gradient_is_the_cpus, kernels=_kernels, dtype=_dtype)
    for _method in ("eagle3", "dspark"):
        _check = partial(waits_only_to_end_chains, method=_method, kernels=_kernels)
        CHECKS[f"{_kernels} {_method} step waits only to end chains"] = _check


def run_gpu_tests(journal: Journal) -> None:
    device = made_up.device_type()
    for name, check in CHECKS.items():
        if device == "cpu" and "waits" in name:
            journal.skip(name, "there is no GPU to wait for")
            continue
        with journal.step(name) as result:
            result.update(check(device))
