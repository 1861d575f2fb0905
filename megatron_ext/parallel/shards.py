"""One view of what an optimizer updates, whatever the layout: a flat range of each parameter.

Norms, clipping, statistics and checkpoints all go through it, so none can look at another tensor than the update does.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.monitoring.statistics import accounts_for, local
from megatron_ext.parallel import mcore


@dataclass(frozen=True)
class Shard:
    """The part of one parameter that this rank updates."""

    name: str
    start: int
    """The index at which the shard begins in the flattened parameter."""
    counted: bool
    """True on exactly one of the ranks that hold the same elements."""
    parameter: Tensor
    optimizer: Any
    """The torch optimizer that holds `parameter` and its state, even if Muon updates it."""

    @property
    def grad(self) -> Tensor:
        decoupled = getattr(self.optimizer, "use_decoupled_grad", False)
        return local(getattr(self.parameter, "decoupled_grad" if decoupled else "grad"))

    def tensors(self) -> dict[str, Tensor]:
        """Returns flat views of the fp32 master, as `weight`, and of the moments."""
        state = {"weight": self.parameter, **self.optimizer.state[self.parameter]}
        state["weight"] = state.pop("master_param", self.parameter)
        return {kind: local(tensor).view(-1) for kind, tensor in state.items() if kind != "step"}


def leaves(optimizer: Any) -> Iterator[Any]:
    """Yields the megatron-core optimizers that each hold one torch optimizer."""
    for child in getattr(optimizer, "chained_optimizers", []):
        yield from leaves(child)
    if not hasattr(optimizer, "chained_optimizers") and optimizer.optimizer is not None:
        yield optimizer


def find_shards(wrapped: nn.Module, optimizer: Any, layout: str, rank: int, by_muon: Collection[str]) -> list[Shard]:
    """Returns this rank's shards, and creates their optimizer state, which would otherwise wait for an update."""
    names = {parameter: name.partition("model.")[2] for name, parameter in wrapped.named_parameters()}
    shards = []
    for leaf in leaves(optimizer):
        inner = leaf.optimizer
        held = [parameter for group in inner.param_groups for parameter in group["params"]]
        if layout == "fsdp":
            buffer = wrapped.param_and_grad_buffer
            names = {parameter: name.partition("model.")[2] for name, parameter in buffer.optimizer_named_parameters}  # type: ignore[union-attr]
            starts = [getattr(p, "megatron_fsdp_slice", slice(0, None)).start for p in held]  # no_shard has no slices.
            shards += [
                Shard(names[p], start, accounts_for(p, rank), p, inner) for p, start in zip(held, starts, strict=True)
            ]
        elif isinstance(leaf, mcore.distrib_optimizer.DistributedOptimizer):
            for parameter, (group, place) in leaf.model_param_group_index_map.items():
                start = leaf._get_model_param_range_map(parameter)["param"].start
                shards.append(Shard(names[parameter], start, True, inner.param_groups[group]["params"][place], inner))
        else:  # Whole parameters, on every rank.
            by_master = {getattr(parameter, "main_param", parameter): name for parameter, name in names.items()}
            shards += [Shard(by_master[p], 0, rank == 0, p, inner) for p in held]
        if isinstance(inner, torch.optim.AdamW) and layout != "fsdp":
            for group in inner.param_groups:
                group["fused"] = True
    shards = [shard for shard in shards if local(shard.parameter).numel()]
    for shard in shards:
        initialise = _initialise_muon if shard.name in by_muon else _initialise_adam
        initialise(shard.parameter, shard.optimizer)
    return sorted(shards, key=lambda shard: shard.name)


def _initialise_muon(parameter: Tensor, optimizer: Any) -> None:
    state = optimizer.state[parameter]
    state.clear()
    state["momentum_buffer"] = torch.zeros_like(local(parameter), dtype=torch.float32)
    if parameter.dtype != torch.float32:
        state["master_param"] = local(parameter).float()


def _initialise_adam(parameter: Tensor, optimizer: Any) -> None:
    state = optimizer.state[parameter]
    if hasattr(optimizer, "initialize_state"):  # TE's FusedAdam, or ours.
        optimizer.initialize_state(parameter, False)
    elif isinstance(optimizer, torch.optim.Adam):
        fused = optimizer.param_groups[0]["fused"]
        state["step"] = torch.zeros((), device=parameter.device if fused else "cpu")
        state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    else:  # Apex's FusedAdam.
        state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))


def set_update_count(optimizer: Any, count: int) -> None:
    """Sets the step count of Adam's bias correction. torch keeps it with each parameter, and TE with each group."""
    for inner in (leaf.optimizer for leaf in leaves(optimizer)):
        if isinstance(inner, torch.optim.Adam):
            for state in inner.state.values():
                if "step" in state:
                    state["step"].fill_(count)
        else:
            for group in inner.param_groups:
                group["step"] = count
