"""Computes norms and counts of parameters and gradients, correctly in any dtype and under any sharding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

# On a CPU, each chunk is copied to float64, so it is sized to fit the cache. CUDA upcasts on the fly, and needs scratch
# memory only for counting.
_CHUNK_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 26}


@dataclass(frozen=True)
class Part:
    """The elements of one parameter that this rank accounts for. Over all ranks, each element is in one part."""

    name: str
    value: Tensor
    grad: Tensor | None = None
    trainable: bool = True


@dataclass(frozen=True)
class Statistics:
    """Norms and counts of a model's parameters and gradients."""

    parameters: int
    trainable: int
    norm: float
    grad_norm: float
    zeros: int
    non_finite: int
    grad_zeros: int
    grad_non_finite: int
    module_norms: dict[str, float]
    module_grad_norms: dict[str, float]

    def row(self) -> dict[str, Any]:
        """Returns these statistics as fields of a metrics row."""
        return {"param_norm": self.norm, "parameters": asdict(self)}


def squared_norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns each tensor's squared norm, in float64 on `device`, with no host sync.

    Each is accumulated in at least fp32, whatever its own dtype.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    totals = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    for (place, dtype), indices in groups.items():
        if place.type == "cpu":  # The CPU's fp32 norm is a running sum, which drifts by more than 1e-5.
            wide = [sum(_square(chunk) for chunk in _chunks(tensors[index])) for index in indices]
            squares = torch.stack(wide)  # type: ignore[arg-type]
        else:
            group = [tensors[index].detach() for index in indices]
            norms = torch._foreach_norm(group, 2, dtype=torch.promote_types(dtype, torch.float32))
            squares = torch.stack(norms).double().square()
        totals[torch.tensor(indices).to(device, non_blocking=True)] = squares.to(device)
    return totals


def _square(chunk: Tensor) -> Tensor:
    wide = chunk.double().flatten()
    return wide @ wide


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor as views of bounded size, so that even a strided tensor is never copied whole."""
    limit = _CHUNK_ELEMENTS.get(tensor.device.type, _CHUNK_ELEMENTS["cuda"])
    tensor = tensor.permute(tensor.dim_order()) if tensor.numel() > limit else tensor  # This gives the order in memory.
    if tensor.numel() <= limit:
        yield tensor.detach()
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for piece in tensor.detach().split(max(limit // tensor[0].numel(), 1)):
            yield from _chunks(piece)


def _counts(tensor: Tensor, device: torch.device) -> Tensor:
    """Counts the zeros and the non-finite elements. After a multiplication by zero, only the latter are non-zero."""
    found = sum(torch.stack([chunk.count_nonzero(), (chunk * 0).count_nonzero()]) for chunk in _chunks(tensor))
    assert isinstance(found, Tensor)
    return torch.stack([tensor.numel() - found[0], found[1]]).to(device)


def summarise(
    parts: Sequence[Part], names: Sequence[str], device: torch.device, group: dist.ProcessGroup | None
) -> Statistics:
    """Reduces the parts to `Statistics`.

    `names` lists all ranks' parameters, in the same order on each. With a `group`, all of its ranks must call this.
    """
    values = [part.value for part in parts]
    grads = [part.value.new_empty(0) if part.grad is None else part.grad for part in parts]
    sizes = [sum(part.value.numel() for part in parts if part.trainable or everything) for everything in (True, False)]
    counts = [
        sum((_counts(t, device) for t in kind), torch.zeros(2, dtype=torch.long, device=device))
        for kind in (values, grads)
    ]
    modules = {module: row for row, module in enumerate(dict.fromkeys(map(_module, names)))}
    rows = torch.tensor([modules[_module(part.name)] for part in parts], dtype=torch.long).to(device, non_blocking=True)
    squares = torch.zeros(2, len(modules), dtype=torch.float64, device=device)
    squares.index_add_(1, rows, torch.stack([squared_norms(values, device), squared_norms(grads, device)]))
    totals = torch.cat([torch.tensor(sizes).to(device, non_blocking=True), *counts, squares.flatten()])
    if group is not None:
        dist.all_reduce(totals, group=group)
    numbers = totals.tolist()
    total, trainable, zeros, non_finite, grad_zeros, grad_non_finite = map(int, numbers[:6])
    by_module = numbers[6 : 6 + len(modules)], numbers[6 + len(modules) :]
    norm, grad_norm = (math.sqrt(sum(kind)) for kind in by_module)
    norms, grad_norms = (dict(zip(modules, map(math.sqrt, kind), strict=True)) for kind in by_module)
    return Statistics(
        total, trainable, norm, grad_norm, zeros, non_finite, grad_zeros, grad_non_finite, norms, grad_norms
    )


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name


def parameter_statistics(model: nn.Module, group: dist.ProcessGroup | None = None) -> Statistics:
    """Returns the statistics of any module, with one host sync. A tied parameter counts once.

    Plain parameters are assumed to be the same on every rank. If any is a DTensor, as under FSDP, then every rank of
    `group` (by default, all ranks) must call this. The gradient is `decoupled_grad`, `grad` or `main_grad`, whichever
    is found first. For megatron-core's DistributedOptimizer, whose reduced gradient is not on the model, use
    `summarise`.
    """
    for module in model.modules():
        if hasattr(module, "synchronize_param_gather"):  # Megatron-FSDP may be holding views of freed storage.
            module.synchronize_param_gather()  # type: ignore[operator]
    named = dict(model.named_parameters())
    sharded = any(isinstance(parameter, DTensor) for parameter in named.values())
    group = (group or dist.group.WORLD) if sharded else None
    parts = [
        Part(name, local(parameter), _gradient(parameter), parameter.requires_grad)
        for name, parameter in named.items()
        if group is None or accounts_for(parameter, dist.get_rank(group))
    ]
    return summarise(parts, list(named), _device_of(named.values()), group)


def l2_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Returns the joint norm of unsharded tensors, as a float64 scalar on their device, with no host sync."""
    unique = list({id(tensor): tensor for tensor in tensors}.values())
    return squared_norms(unique, _device_of(unique)).sum().sqrt()


def local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def accounts_for(tensor: Tensor, rank: int) -> bool:
    """Returns whether this rank counts the tensor's local elements.

    Among ranks with the same elements, the first does.
    """
    if not isinstance(tensor, DTensor):
        return rank == 0
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or [], strict=True)
    return not any(placement.is_replicate() and place for placement, place in places)


def _gradient(parameter: Tensor) -> Tensor | None:
    found = (getattr(parameter, name, None) for name in ("decoupled_grad", "grad", "main_grad"))
    return next((local(grad) for grad in found if grad is not None), None)


def _device_of(tensors: Iterable[Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
