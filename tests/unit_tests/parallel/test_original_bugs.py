"""Puts each guarantee's original bug back, and sees its check fail."""

import math
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from megatron_ext.data.corpus.order import Order
from megatron_ext.gpu_report.layouts import check_layout, tiny_run_for
from megatron_ext.monitoring import statistics
from megatron_ext.monitoring.straggler import StragglerDetector
from megatron_ext.parallel.muon import Muon
from megatron_ext.parallel.shards import Shard
from megatron_ext.parallel.updater import Updater
from megatron_ext.preflight.checks import run_checks
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def steps_by_floor_division():
    honest = Order.__init__

    def floored(self, sources, weights, batch_size, seed):
        honest(self, sources, weights, batch_size, seed)
        self.steps_per_epoch = math.floor(len(sources) / batch_size)

    return patch.object(Order, "__init__", floored)


def the_short_step_is_not_applied():
    """Only by Muon, and only in the first epoch, so that the final step alone doesn't show it."""
    honest, steps = Muon.step, Counter()

    def step(self, lr):
        steps[self] += 1
        honest(self, 0.0 if steps[self] == 3 else lr)

    return patch.object(Muon, "step", step)


def reduced_before_the_last_micro_batch():
    honest, held = Updater.accumulate, {}

    def late(self, batch, last):
        if not last:
            return honest(self, batch, False)
        leaked, held[self] = held.get(self, 0.0 if isinstance(batch, float) else batch), batch
        return honest(self, leaked, True)

    return patch.object(Updater, "accumulate", late)


def norm_from_param_grad():
    def grad(shard):
        found = shard.parameter.grad
        return torch.zeros_like(shard.tensors()["weight"]) if found is None else statistics.local(found)

    return patch.object(Shard, "grad", property(grad))


def norm_in_the_parameters_dtype():
    return patch.object(statistics, "_square", lambda chunk: chunk.square().sum().double())


def flops_never_reset():
    honest = StragglerDetector._reset

    def forgetful(self):
        flops = getattr(self, "_flops", {})
        honest(self)
        self._flops = dict(flops)

    return patch.object(StragglerDetector, "_reset", forgetful)


def moments_not_restored():
    honest = Updater.load
    return patch.object(
        Updater,
        "load",
        lambda self, read, state: honest(self, lambda key, *span: read(key, *span) * ("weight/" in key), state),
    )


def failures(world, bug, layout, folder):
    with bug():
        return [finding.name for finding in check_layout(world, layout, folder) if not finding.passed]


@pytest.mark.parametrize(
    ("bug", "layout", "check"),
    [
        (steps_by_floor_division, "ddp-fp32-adamw", "1. trailing window"),
        (the_short_step_is_not_applied, "ddp-bf16-muon+mtp", "1. trailing window"),
        (reduced_before_the_last_micro_batch, "distributed_optimizer-bf16-adamw", "2. boundary micro-batch"),
        (norm_from_param_grad, "fsdp_optim_grads_params-bf16_precision_aware-adamw", "3. gradient source"),
        (norm_in_the_parameters_dtype, "ddp-bf16-adamw", "4. parameter norm"),
        (flops_never_reset, "ddp-fp32-adamw", "5. throughput window"),
        (moments_not_restored, "ddp-fp32-adamw", "save and resume"),
    ],
)
def test_the_check_fails_with_the_bug_put_back(tmp_path, bug, layout, check):
    assert check in on_ranks(2, failures, bug, layout, tmp_path)[0]


def sums_in_another_order():
    """No bug: a GPU's gradients differ from call to call in their last bits."""
    honest, random = Updater.update, torch.Generator().manual_seed(0)

    def update(self):
        for parameter in self.model.parameters():
            parameter.main_grad *= 1 + 3e-7 * torch.randn(parameter.shape, generator=random)
        return honest(self)

    return patch.object(Updater, "update", update)


def inexact_failures(world, change, folder):
    with change():
        findings = run_checks(tiny_run_for(world, "ddp-bf16-muon+mtp", folder), folder, exact=False)
        return [finding.name for finding in findings if finding.error > finding.limit / 3]


@pytest.mark.parametrize(
    ("change", "failed"), [(sums_in_another_order, []), (moments_not_restored, ["save and resume"])]
)
def test_a_head_with_experts_in_bf16_has_room_for_rounding_but_not_for_a_bug(tmp_path, change, failed):
    assert on_ranks(1, inexact_failures, change, tmp_path) == [failed]
