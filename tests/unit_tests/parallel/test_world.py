import itertools
import os
import time
from dataclasses import replace

import pytest
import torch

from megatron_ext.errors import Interrupted, UserError
from megatron_ext.parallel import mcore
from megatron_ext.parallel.config import ParallelConfig
from megatron_ext.parallel.world import connecting, join_world
from megatron_ext.slurm.environment import Placement
from tests.support.ranks import on_ranks
from tests.support.runs import wait_until


def slow_leader(_):
    with join_world(Placement(), ParallelConfig(timeout_s=0.2)) as impatient:
        return impatient.by_leader(lambda _: time.sleep(1.5) or "ready")


def test_the_others_wait_for_the_leader_beyond_the_timeout():
    assert on_ranks(2, slow_leader) == ["ready", "ready"]


def one_fails(world):
    try:
        with world.together():
            if world.rank == 1:
                raise UserError("mend this")
    except UserError as error:
        return str(error)


def test_one_ranks_error_reaches_all():
    assert on_ranks(3, one_fails) == ["mend this"] * 3


def a_waiting_rank_is_signalled(outer):
    with join_world(Placement(), ParallelConfig(), lambda: "asked" if outer.rank == 1 else None) as world:
        try:
            world.by_leader(lambda poll: poll())
        except Interrupted as reason:
            return str(reason)


def test_a_signal_to_a_waiting_rank_stops_the_leaders_work():
    assert on_ranks(2, a_waiting_rank_is_signalled) == ["asked", "asked"]


def on_no_such_interface(_):
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-nic"
    try:
        with join_world(Placement(), ParallelConfig()):
            return "connected"
    except UserError as error:
        return str(error)


def test_a_failure_to_connect_names_the_interface_settings():
    (message,) = on_ranks(1, on_no_such_interface)
    assert "no-such-nic" in message
    assert "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME" in message


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.AcceleratorError("CUDA error: out of memory"), "The GPU is full"),
        (RuntimeError("NCCL error: unhandled cuda error. Last error:\nCuda failure 2 'out of memory'"), "GPU is full"),
        (RuntimeError("ncclUnhandledCudaError. Last error:\nFailed to CUDA calloc 6291456 bytes"), "The GPU is full"),
        (RuntimeError("NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"), "The GPU failed"),
    ],
)
def test_a_gpus_failure_is_not_blamed_on_the_network(error, cause):
    with pytest.raises(UserError, match=cause) as raised, connecting(1, 60):
        raise error
    assert "IFNAME" not in str(raised.value)


def what_megatron_calls():
    mesh = vars(torch.distributed.device_mesh.DeviceMesh)
    return mcore.parallel_state.torch, torch.Tensor.cuda, torch.Tensor.type, mesh["from_group"]


def after_cpu_and_cuda_runs(world):
    real, found = what_megatron_calls(), []
    for device in ("cpu", "cpu", "cuda", "cpu"):
        mcore.prepare(replace(world, device=torch.device(device)))
        found.append({now is before for now, before in zip(what_megatron_calls(), real, strict=True)})
    return found


def test_a_run_on_cuda_gets_the_real_torch_after_runs_on_a_cpu():
    assert on_ranks(1, after_cpu_and_cuda_runs) == [[{False}, {False}, {True}, {False}]]


def one_is_slow(world, flag):
    """Rank 1 is held in its first item until rank 0 has done all the others."""
    items, mine = world.deal(range(50)), []
    first = [next(items)]
    world.gather(None)
    with world.together(in_step=False) as poll:
        for item in itertools.chain(first, items):
            mine.append(item)
            if world.rank == 1:
                wait_until(flag.exists, seconds=60)
            poll()
        flag.touch()
    return mine, list(world.deal("ab"))


def test_a_slow_rank_holds_up_no_other_and_is_dealt_less(tmp_path):
    (quick, letters), (slow, more) = on_ranks(2, one_is_slow, tmp_path / "done")
    assert (len(slow), sorted(quick + slow), sorted(letters + more)) == (1, list(range(50)), ["a", "b"])


def ends_out_of_step(outer, how):
    with join_world(Placement(), ParallelConfig(), lambda: how if (outer.rank, how) == (1, "asked") else None) as world:
        try:
            with world.together(in_step=False) as poll:
                for count in itertools.count():
                    poll()
                    time.sleep(0.001 * world.rank)
                    if (world.rank, count, how) == (1, 5, "failed"):
                        raise UserError(how)
        except (Interrupted, UserError) as reason:
            return world.gather(str(reason))


@pytest.mark.parametrize("how", ["asked", "failed"])
def test_ranks_that_are_out_of_step_still_end_together(how):
    assert on_ranks(3, ends_out_of_step, how) == [[how] * 3] * 3
