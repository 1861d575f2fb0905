"""Compiles what a real step launches, for GPUs that needn't be there."""

from dataclasses import replace

import pytest
import torch

from benchmarks.counts import BLOCK_SPEC, META, SPEC, MicroBatch
from benchmarks.tally import tallied
from megatron_ext.kernels import fused_attention
from megatron_ext.kernels.fp8 import quantise_fused
from megatron_ext.kernels.fused_elementwise import rms_norm
from megatron_ext.kernels.fused_experts import clamped_swiglu, combine
from megatron_ext.kernels.launch import watch_launches
from megatron_ext.kernels.paged_attention import attend_paged
from megatron_ext.kernels.spans import Context, Spans
from tests.support.compiling import compile_for, problems_of
from tests.support.paper import paper_config

pytestmark = pytest.mark.compile
ARCHITECTURES = [80, 90, 100]
DFLASH = {"anchor_predicts": False, "markov_rank": 0, "confidence_inputs": 0, "window": 32}


def step(dtype=torch.bfloat16, loss="cross_entropy", **sizes):
    config = paper_config(kernels="triton", depth=2, loss=loss)
    work = MicroBatch([30, 70], config, replace(SPEC, taps=[1, 2, 3], **sizes), dtype)
    with tallied(0):
        work.train(work.read())


def block_step(method, loss, **shape):
    config = paper_config(method, kernels="triton", loss=loss)
    work = MicroBatch([30, 70], config, replace(BLOCK_SPEC, layers=1, **shape))
    with tallied(0):
        work.train(work.made_up_features())


def soft_capped_attention():
    query, keys = (torch.empty(70, heads, 256, dtype=torch.bfloat16, device=META) for heads in (16, 8))
    fused_attention.attend_forward(query, Context(keys, keys), Spans.causal([70], META), soft_cap=50.0)


def decoding_attention(dtype=torch.bfloat16):
    indices = torch.empty(3, 9, dtype=torch.long, device=META)
    for heads, dim, extras in [(32, 128, False), (64, 64, True), (16, 256, False)]:
        query, keys = (torch.empty(*shape, dim, dtype=dtype, device=META) for shape in [(3, heads), (10, 8, 64)])
        more = (50.0, torch.empty(heads, dtype=dtype, device=META)) if extras else ()
        attend_paged(query, keys, keys, indices, indices[0], indices[0], 0.1, *more)


def experts():
    results, biases = (torch.empty(rows, 5760, dtype=torch.bfloat16, device=META) for rows in (12, 32))
    chosen = torch.empty(3, 4, dtype=torch.long, device=META)
    clamped_swiglu(results, biases, chosen.flatten().int(), 1.702, 7.0)
    for bias in (biases, None):
        combine(results, chosen, chosen.bfloat16(), bias, chosen)


def quantising():
    for width in (4096, 12288, 28672):
        rows = torch.empty(3, width, dtype=torch.bfloat16, device=META)
        quantise_fused(rows)
        quantise_fused(rows, rows)


def launches_of(work):
    launches = []
    with watch_launches(launches.append):
        work()
    return launches


# One case for each row of the tables of tiles. The rest differ from those only in masks and types, so one GPU will do.
CASES = {
    "llama_8b": (step, ARCHITECTURES),
    "head_64": (lambda: step(loss="lk_alpha", head_dim=64, heads=32, kv_heads=4), ARCHITECTURES),
    "head_256": (lambda: step(loss="lk_lambda", head_dim=256, heads=16), ARCHITECTURES),
    "soft_cap": (soft_capped_attention, ARCHITECTURES),
    "decoding": (decoding_attention, ARCHITECTURES),
    "decoding_in_fp32": (lambda: decoding_attention(torch.float32), [80]),
    "experts": (experts, [90]),
    "fp8": (quantising, [90, 100]),
    "dspark": (lambda: block_step("dspark", "dspark"), ARCHITECTURES),
    "dflash": (lambda: block_step("dflash", "hard_cross_entropy", **DFLASH), [90]),
    "head_96_in_fp16": (lambda: step(torch.float16, head_dim=96, heads=28, kv_heads=4, hidden_size=3584), [90]),
    "head_256_in_fp32": (lambda: step(torch.float32, head_dim=256, heads=16), [80]),
}


@pytest.mark.parametrize(("case", "architecture"), [(case, gpu) for case, (_, gpus) in CASES.items() for gpu in gpus])
def test_kernels_compile_without_spills_and_fit_in_shared_memory(case, architecture, monkeypatch):
    monkeypatch.setattr(fused_attention, "capability", lambda _: divmod(architecture, 10))
    kernels = {compile_for(architecture, launch) for launch in launches_of(CASES[case][0])}
    assert kernels
    assert [(kernel.name, problem) for kernel in kernels for problem in problems_of(kernel, architecture)] == []


def test_a_spill_is_noticed():
    (launch,) = launches_of(lambda: rms_norm(torch.empty(2, 4096, device=META), torch.empty(4096, device=META), 1e-5))
    starved = replace(launch, constants=launch.constants | {"num_warps": 1, "maxnreg": 32})
    assert "spills" in problems_of(compile_for(90, starved), 90)[0]
