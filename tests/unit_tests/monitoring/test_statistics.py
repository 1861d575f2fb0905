import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from megatron_ext.api import l2_norm, parameter_statistics
from tests.support.drafts import Watch
from tests.support.ranks import on_ranks

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def exact(tensors):
    return math.sqrt(
        math.fsum(float(part.double().square().sum()) for t in tensors for part in t.flatten().split(1 << 22))
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hundred_million_elements_with_bounded_scratch(dtype):
    block = (torch.rand(100_000) + 1).to(dtype)
    model = nn.ParameterList([block.repeat(1000).view(10_000, 10_000).T])
    with Watch() as watch:
        found = parameter_statistics(model)
    assert found.norm == pytest.approx(exact([block]) * 1000**0.5, rel=1e-5)
    assert watch.largest <= 1 << 17


@pytest.mark.parametrize("dtype", DTYPES)
def test_over_a_thousand_tensors_with_no_host_sync(dtype):
    tensors = [(300 * torch.randn(index % 97)).to(dtype) for index in range(1200)]
    with Watch() as watch:
        norm = l2_norm(tensors)
    assert "_local_scalar_dense" not in watch.operations
    assert norm.item() == pytest.approx(exact(tensors), rel=1e-5)


def test_float64_is_not_narrowed():
    assert l2_norm([torch.tensor([3e100, 4e100], dtype=torch.float64)]).item() == pytest.approx(5e100, rel=1e-12)


def test_counts_with_tied_frozen_and_broken_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False).zero_()
    model[0].weight.grad = torch.ones(3, 3)
    model[0].weight.decoupled_grad = torch.eye(3) * 2
    found = parameter_statistics(model)
    assert (found.parameters, found.trainable, found.zeros, found.grad_zeros) == (15, 12, 3, 6)
    assert found.module_norms == pytest.approx({"0": exact(p.detach() for p in model[0].parameters()), "1": 0})
    assert found.module_grad_norms == pytest.approx({"0": 12**0.5, "1": 0})
    model[0].bias.grad = torch.tensor([torch.inf, torch.nan, 1])
    assert (parameter_statistics(model).grad_non_finite, found.grad_non_finite) == (2, 0)


def sharded_errors(_):
    errors = []
    for dtype in DTYPES:
        for shape, names in (((3,), ("shard",)), ((3, 1), ("replicate", "shard"))):
            torch.manual_seed(0)
            model = nn.ParameterList([torch.randn(index % 7 + 1, 3, dtype=dtype) for index in range(1001)])
            holder = nn.Sequential(model)
            expected = exact(parameter.detach() for parameter in holder.parameters())
            fully_shard(holder, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
            found = parameter_statistics(holder)
            assert found.parameters == 12_012
            errors.append(abs(found.norm / expected - 1))
    return errors


@pytest.mark.slow
def test_sharded_and_replicated_parameters_count_once():
    assert max(map(max, on_ranks(3, sharded_errors))) < 1e-5
