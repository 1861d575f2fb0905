"""Every layout, on 1, 2 and 3 ranks, against one process of plain torch."""

import functools
import os
from collections import Counter

import pytest
import torch

from megatron_ext.data.corpus.order import balance_ranks, pack
from megatron_ext.gpu_report.layouts import (
    BLOCK_LAYOUTS,
    LAYOUTS,
    MTP_LAYOUTS,
    check_layouts,
    reference_for,
    tiny_run_for,
)
from megatron_ext.preflight.checks import Outcome, difference
from megatron_ext.training.feed import feed
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

MAIN = [name for name in LAYOUTS if "no_overlap" not in name]
# One for each wrapper and precision. EVERY_LAYOUT=1 runs them all, as the GPU report does.
SOME_BLOCKS = ["ddp-bf16-muon+dspark", "distributed_optimizer-fp16-adamw+dspark", "fsdp-bf16_moments+dflash"]
SOME_BLOCKS += ["fsdp_optim_grads_params-fp32-muon+dspark", "fsdp_optim_grads_params-no_overlap-frozen_head+dspark"]
SOME_BLOCKS += ["distributed_optimizer-fp16-adamw+dflash2", "fsdp_optim_grads_params-fp32-muon+dflash2"]
SOME_MTP = ["ddp-bf16-muon+mtp", "distributed_optimizer-fp16-adamw+mtp", "fsdp-bf16_moments+mtp"]
SOME_MTP += ["fsdp_optim_grads_params-fp32-muon+mtp"]
OTHER_METHODS = [*BLOCK_LAYOUTS, *MTP_LAYOUTS] if os.environ.get("EVERY_LAYOUT") else [*SOME_BLOCKS, *SOME_MTP]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def findings(request, folder):
    """Of all the layouts that were selected, from one pair of processes."""
    test = test_the_five_guarantees_and_an_exact_resume_on_two_ranks
    names = [item.callspec.params["name"] for item in request.session.items if item.function is test]
    return on_ranks(2, check_layouts, names, folder)


@pytest.mark.parametrize("name", [*LAYOUTS, *OTHER_METHODS])
def test_the_five_guarantees_and_an_exact_resume_on_two_ranks(findings, name):
    for rank in findings:
        assert len(rank[name]) == 6
        assert [str(finding) for finding in rank[name] if not finding.passed] == []


def compare(world, folder):
    tiny_runs = {name: tiny_run_for(world, name, folder) for name in MAIN}
    return {name: difference(r.run(folder / f"{name}-{world.size}"), reference_for(r)) for name, r in tiny_runs.items()}


@functools.cache
def differences(size, folder):
    return on_ranks(size, compare, folder)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("size", [1, 3])
def test_loss_grad_norm_and_weights_are_one_process_s(folder, size, name):
    assert max(rank[name] for rank in differences(size, folder)) < (1e-5 if "fp32" in name else 3e-3)


def pack_counts(world, folder):
    tiny = tiny_run_for(world, "ddp-fp32-adamw", folder)
    (_, task), lengths = tiny.task(), tiny.corpus.lengths
    shares = [balance_ranks(tiny.order.global_batch(step).conversations, task.cost, 3) for step in range(1, 7)]
    return [[len(pack(share, lengths, tiny.train.micro_batch_tokens)) for share in step] for step in shares]


def test_that_run_has_several_unequal_and_no_micro_batches(folder):
    (steps,) = on_ranks(1, pack_counts, folder)
    assert any(max(counts) > min(counts) > 0 for counts in steps)
    assert steps[-1] == [1, 0, 0]


def start(world, name, folder):
    return tiny_run_for(world, name, folder).run(folder / "moved", stop_at=4).rows


def finish(world, name, folder, earlier):
    tiny = tiny_run_for(world, name, folder)
    rest = tiny.run(folder / "moved")
    return difference(Outcome(earlier + rest.rows, rest.weights), reference_for(tiny))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((3, "fsdp_optim_grads_params-fp32-adamw"), (2, "fsdp_optim_grads_params-fp32-adamw")),
        ((2, "distributed_optimizer-fp32-adamw"), (1, "ddp-fp32-adamw")),
        ((3, "fsdp_optim_grads_params-fp32-adamw+dspark"), (1, "ddp-fp32-adamw+dspark")),
        ((1, "ddp-fp32-muon"), (3, "fsdp_optim_grads_params-fp32-muon")),
    ],
)
def test_a_resume_on_other_ranks_or_another_layout_agrees_to_rounding(tmp_path, first, second):
    earlier = on_ranks(first[0], start, first[1], tmp_path)[0]
    assert max(on_ranks(second[0], finish, second[1], tmp_path, earlier)) < 1e-5


def reductions(world, folder):
    found = {}
    for name in ("ddp", "distributed_optimizer", "fsdp_no_shard", "fsdp_optim"):
        tiny, found[name] = tiny_run_for(world, f"{name}-fp32-adamw", folder), []
        trainer = tiny.trainer()
        for capacity in (1000, 1000, 1):  # The first step has a gather of its own.
            stream = feed([tiny.order.global_batch(1)], trainer.task, tiny.corpus.lengths, capacity, world)
            with torch.autograd.profiler.profile(use_kineto=True) as profile:
                trainer.step(stream)
            events = (event.name() for event in profile.kineto_results.events())  # Parsing them takes seconds.
            found[name].append(Counter(event for event in events if event.startswith("gloo:")))
    return found


def test_more_micro_batches_cost_no_more_collectives(folder):
    for name, (_, one, many) in on_ranks(2, reductions, folder)[0].items():
        assert one.total() > 0
        assert many == one, name
