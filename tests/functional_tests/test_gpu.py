"""What only a GPU can show. The checks are in the package, so that `gpu_report` can run them without a checkout."""

import importlib.util

import pytest
import torch

from megatron_ext.gpu_report.checks import CHECKS
from megatron_ext.gpu_report.jobs import whole_job
from megatron_ext.gpu_report.layouts import LAYOUTS, check_fused_adam, check_layouts
from tests.support.ranks import on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("name", CHECKS)
def test_a_check(name):
    CHECKS[name]("cuda")


def test_every_layout_on_every_gpu(tmp_path):
    for rank in on_ranks(torch.cuda.device_count(), check_layouts, list(LAYOUTS), tmp_path, device="cuda"):
        assert [(name, str(finding)) for name, found in rank.items() for finding in found if not finding.passed] == []


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine") is None, reason="no Transformer Engine")
def test_precision_aware_mode_uses_fused_adam(tmp_path):
    on_ranks(1, check_fused_adam, tmp_path, device="cuda")


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_whole_run(tmp_path, kernels):
    whole_job(tmp_path, kernels)
