"""What the tests' own launcher says of a rank that dies, and that FSDP leaves Gloo no work to finish behind it."""

import ctypes

import pytest
import torch.distributed as dist

from megatron_ext.gpu_report.layouts import tiny_run_for
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def read_address_zero(world):
    ctypes.string_at(0)


def test_a_crash_is_reported_with_its_signal_and_its_place():
    with pytest.raises(AssertionError, match=r"exit code -11 .*Segmentation fault.*in read_address_zero"):
        on_ranks(1, read_address_zero)


def count_gathers(world, folder):
    """Returns how many of FSDP's gathers had finished when their call returned, and how many were left to run."""
    tiny, handles = tiny_run_for(world, "fsdp_optim_grads_params-fp32-muon", folder), []
    honest = dist.distributed_c10d._CoalescingManager.__init__

    def remember(handle):
        honest(handle)
        handles.append(handle)

    dist.distributed_c10d._CoalescingManager.__init__ = remember
    tiny.run(folder / "run", stop_at=1)
    return sum(not handle.works for handle in handles), sum(bool(handle.works) for handle in handles)


def test_fsdp_leaves_no_gather_running_on_a_cpu(tmp_path):
    for finished, left in on_ranks(2, count_gathers, tmp_path):
        assert finished > 0
        assert left == 0
