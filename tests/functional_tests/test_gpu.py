"""What only a GPU can show."""

import copy
import importlib.util
from dataclasses import replace

import pytest
import torch

from megatron_ext.api import StragglerDetector, l2_norm
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3.objective import Eagle3Objective
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.drafts import (
    SPEC,
    batch_of,
    loss_and_grads,
    random_conversation,
    random_draft,
    random_embedding_and_head,
    relative_error,
)
from tests.support.layouts import LAYOUTS, check_layouts, tiny_run_for
from tests.support.ranks import on_ranks
from tests.support.runs import column, recipe

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
WIDE = replace(SPEC, head_dim=64)


def on_gpu(frozen):
    return EmbeddingAndHead(frozen.embedding.cuda(), Head(frozen.head.weight.cuda()))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_the_cuda_kernels_give_the_cpus_gradient(dtype, limit):
    draft, frozen, config = random_draft(WIDE), random_embedding_and_head(), DraftConfig(depth=4, chunk_rows=700)
    packs = [[random_conversation(length) for length in (601, 2, 37)]]
    _, found = loss_and_grads(copy.deepcopy(draft).to("cuda", dtype), on_gpu(frozen), config, packs, 256.0)
    _, expected = loss_and_grads(draft, frozen, config, packs, 256.0)
    assert max(relative_error(found[name], expected[name]) for name in expected) < limit


def test_the_exact_unroll_norms_and_timers_never_wait_for_the_device():
    frozen, config, detector = on_gpu(random_embedding_and_head()), DraftConfig(), StragglerDetector("cuda")
    objective, batch = (
        Eagle3Objective(random_draft(WIDE), frozen, config).cuda(),
        batch_of([random_conversation(99)], frozen, config),
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        with detector.section("draft"):
            objective(batch).loss.backward()
            l2_norm(objective.parameters())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert detector.report().ranks[0].seconds["draft"] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_norm_of_a_large_tensor(dtype):
    tensor = (torch.rand(100_000_000, device="cuda") + 1).to(dtype)
    assert l2_norm([tensor]).item() == pytest.approx(tensor.double().norm().item(), rel=1e-5)


def test_every_layout_on_every_gpu(tmp_path):
    for rank in on_ranks(torch.cuda.device_count(), check_layouts, list(LAYOUTS), tmp_path, device="cuda"):
        assert [(name, str(finding)) for name, found in rank.items() for finding in found if not finding.passed] == []


def describe_engine(world, folder):
    return str(tiny_run_for(world, "fsdp-bf16_moments", folder).trainer().engine)


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine") is None, reason="no Transformer Engine")
def test_precision_aware_mode_uses_fused_adam(tmp_path):
    assert "FusedAdam from transformer_engine" in on_ranks(1, describe_engine, tmp_path, device="cuda")[0]


def test_a_whole_run(tiny_run, tiny_data, tmp_path):
    recipe(
        "train_eagle3", *tiny_run, "parallel.device=cuda", f"data.eval={tiny_data[1]}", "train.epochs=2", "eval.every=5"
    )
    losses = column(tmp_path / "run", "loss")
    assert losses[-1] < losses[0]
