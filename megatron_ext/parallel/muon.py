"""Muon on flat shards, so that it works under every layout and precision.

Momentum is elementwise, and stays with each shard. Only the orthogonalisation needs a whole matrix, so each matrix has
an owner, which is sent the pieces and sends back the result. megatron-core's AdamW updates all other parameters.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from emerging_optimizers.orthogonalized_optimizers.muon_utils import newton_schulz
from emerging_optimizers.utils import fp32_matmul_precision
from torch import Tensor

from megatron_ext.monitoring.statistics import local
from megatron_ext.parallel.layouts import Layout
from megatron_ext.parallel.shards import Shard
from megatron_ext.parallel.world import World

_ADAMS_RMS = 0.2
"""An update is scaled to the RMS of a typical AdamW update, so that one learning rate suits both."""
_LEAST_SQUARE = 1e-3
"""This is added to each column's relative square, so that the noise of an unused input is not made large."""
_TINY = torch.finfo(torch.float32).tiny


class Muon:
    """Updates the fp32 masters of some matrices. Every rank makes the same calls, even one that holds none of them."""

    def __init__(self, shapes: dict[str, list[int]], shards: Sequence[Shard], layout: Layout, world: World) -> None:
        self._shapes, self._config, self._world = shapes, layout.optimizer, world
        self._precision = layout.muon_precision(world.device)
        self._shards = {shard.name: shard for shard in shards if shard.name in shapes}
        self._is_replicated = layout.parallel.name == "ddp"
        costliest_first = sorted(shapes, key=lambda name: -min(shapes[name]) * math.prod(shapes[name]))
        self._rounds = list(itertools.batched(costliest_first, world.size))
        """The matrices of each round. Rank i owns the i-th, so no rank holds more than two whole ones at a time."""

    def step(self, lr: float) -> None:
        for names in self._rounds:
            owned = None
            for owner, name in enumerate(names):
                direction = self._direction(name, owner)
                if owner == self._world.rank:
                    owned = direction
            if owned is not None:
                owned = self._orthogonalised(owned)
            for owner, name in enumerate(names):
                update = owned if owned is not None and owner == self._world.rank else self._zeros(name)
                dist.broadcast(update, owner)
                if shard := self._shards.get(name):
                    self._apply(shard, _piece(update, shard), lr)

    @contextmanager
    def hidden_from_adam(self) -> Iterator[None]:
        """Hides the matrices from AdamW within the block.

        Otherwise they stay in AdamW's groups, through which megatron-core unscales and zeroes their gradients.
        """
        ours = {id(shard.parameter) for shard in self._shards.values()}
        optimizers = {shard.optimizer for shard in self._shards.values()}
        groups = [(group, group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
        for group, parameters in groups:
            group["params"] = [parameter for parameter in parameters if id(parameter) not in ours]
        try:
            yield
        finally:
            for group, parameters in groups:
                group["params"] = parameters

    def _direction(self, name: str, owner: int) -> Tensor:
        """Updates the momentum, and returns Nesterov's direction, which is complete only on the `owner`."""
        whole, momentum = self._zeros(name), self._config.muon_momentum
        if shard := self._shards.get(name):
            grad = shard.grad.flatten().float()
            mean = shard.tensors()["momentum_buffer"].lerp_(grad, 1 - momentum)
            if shard.counted or self._is_replicated:
                torch.lerp(grad, mean, momentum, out=_piece(whole, shard))
        if not self._is_replicated:
            dist.reduce(whole, owner)
        return whole

    def _orthogonalised(self, direction: Tensor) -> Tensor:
        """Returns Muon's update, as if each input had been divided by a power of its size.

        A column of the gradient is as large as its input, and a target's channels differ a hundredfold. Without this,
        the few large ones would take most of the update's effect on the output.
        """
        scales = _column_scales(direction, self._config.muon_balance)
        with fp32_matmul_precision(self._precision):
            orthogonal = newton_schulz(direction.mul_(scales), self._config.muon_steps)
        size = orthogonal.norm() * _ADAMS_RMS * max(direction.shape) ** 0.5
        return orthogonal.mul_(scales).mul_(size / orthogonal.norm().clamp(min=_TINY)).contiguous()

    def _apply(self, shard: Shard, update: Tensor, lr: float) -> None:
        master = shard.tensors()["weight"]
        master.mul_(1 - lr * self._config.weight_decay).add_(update, alpha=-lr)
        local(shard.parameter).view(-1).copy_(master)  # A precision-aware optimizer keeps the master apart.

    def _zeros(self, name: str) -> Tensor:
        return torch.zeros(self._shapes[name], device=self._world.device)


def _column_scales(direction: Tensor, power: float) -> Tensor:
    """Returns each column's norm to the `-power`, relative to that of a typical column."""
    squares = torch.linalg.vector_norm(direction, dim=0).square()
    return (squares / squares.mean().clamp(min=_TINY) + _LEAST_SQUARE) ** (-power / 2)


def _piece(whole: Tensor, shard: Shard) -> Tensor:
    return whole.view(-1)[shard.start :][: local(shard.parameter).numel()]
