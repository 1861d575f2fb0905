"""A model under megatron-core, with the same few operations for every layout, precision and optimizer."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_ext.monitoring.statistics import Part, Statistics, local, squared_norms, summarise
from megatron_ext.parallel import mcore
from megatron_ext.parallel.layouts import MIN_LOSS_SCALE, Layout, build_optimizer, build_schedule, wrap
from megatron_ext.parallel.muon import Muon
from megatron_ext.parallel.shards import find_shards, leaves, set_update_count
from megatron_ext.parallel.world import World

Reader = Callable[[str, int, int], Tensor]
"""A function that returns elements `start` to `stop` of a named flat tensor."""


@dataclass(frozen=True)
class Update:
    """The outcome of one optimizer step."""

    applied: bool
    lr: float
    grad_norm: float
    """The gradient's norm before clipping."""
    loss_scale: float | None
    """The fp16 loss scale that this step used, or None."""

    @property
    def scale_can_fall(self) -> bool:
        return self.loss_scale is not None and self.loss_scale > MIN_LOSS_SCALE


class Updater:
    """A model with its data-parallel wrapper, optimizer and learning rate schedule."""

    def __init__(
        self, model: nn.Module, layout: Layout, world: World, total_steps: int, head: nn.Module | None = None
    ) -> None:
        """All ranks start from rank 0's weights. The `head` stays with AdamW under Muon, and takes `head_lr`."""
        mcore.prepare(world)
        self.model, self.layout, self.world, self.total_steps = model, layout, world, total_steps
        for parameter in model.to(world.device).parameters():
            dist.broadcast(parameter.data, 0)
        start = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
        self.shapes = {name: list(weight.shape) for name, weight in start.items()}
        model.to(layout.dtype(world.device))
        self._frozen = {name: p.detach().clone() for name, p in model.named_parameters() if not p.requires_grad}
        for parameter in head.parameters() if head else []:
            parameter.is_embedding_or_output_parameter = True  # type: ignore[attr-defined]
        matrices = {name: self.shapes[name] for name in _matrices(model) if layout.optimizer.name == "muon"}
        self._wrapped = wrap(model, layout, world)
        self._optimizer = build_optimizer(self._wrapped, layout, world.device)
        self._schedule = build_schedule(self._optimizer, layout.optimizer, total_steps)
        self._shards = find_shards(self._wrapped, self._optimizer, layout.parallel.name, world.rank, matrices)
        self._muon = Muon(matrices, self._shards, layout, world)
        self._scaler = getattr(next(leaves(self._optimizer)), "grad_scaler", None)
        self._updates, self._clipped_by = 0, 1.0
        self._stride = 1.0
        """The distance by which one step moves the learning rate schedule."""
        self.around_backward: Callable[[], AbstractContextManager[Any]] = nullcontext
        """A context manager that times an ordinary backward pass."""
        for shard in self._shards:  # megatron-core made its masters from weights that were already rounded.
            master = shard.tensors()["weight"]
            master.copy_(start[shard.name].flatten()[shard.start :][: len(master)])

    def __str__(self) -> str:
        kinds = {type(leaf.optimizer) for leaf in leaves(self._optimizer)}
        origins = sorted(f"{kind.__name__} from {kind.__module__.partition('.')[0]}" for kind in kinds)
        absent = "" if mcore.HAS_TRANSFORMER_ENGINE else f"; Transformer Engine is {mcore.TRANSFORMER_ENGINE_ABSENCE}"
        world, dtype = self.world, self.layout.dtype(self.world.device)
        return f"{world.size} x {world.device.type}: {self.layout} in {dtype} ({', '.join(origins)}{absent})"

    def zero_grad(self) -> None:
        self._wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()

    def accumulate(self, batch: Any, last: bool) -> Any:
        """Runs one micro-batch forward and backward. After a step's `last`, the gradients are reduced on every rank.

        The model returns a result with its true `loss`, to which fp16's loss scale is applied here. A model that sets
        `runs_own_backward` is given the scale instead.
        """
        with nullcontext() if last else self._wrapped.no_sync():
            scale = self._optimizer.get_loss_scale()
            if getattr(self.model, "runs_own_backward", False):
                result = self._wrapped(batch, scale)
                result.loss.backward()
            else:
                result = self._wrapped(batch)
                with self.around_backward():
                    (result.loss * scale).sum().backward()
        if last:
            self._wrapped.finish_grad_sync()
        return result

    @torch.no_grad()
    def update(self) -> Update:
        """Clips and steps, or does neither on any rank if the gradient is not finite. The schedule moves either way."""
        scale = None if self._scaler is None else float(self._scaler.scale)
        overflowed = self._optimizer.prepare_grads()
        square = squared_norms([shard.grad for shard in self._shards if shard.counted], self.world.device).sum()
        dist.all_reduce(square)
        norm = math.sqrt(square)
        lr, limit = self._schedule.get_lr({}), self.layout.optimizer.clip_grad
        applied = math.isfinite(norm) and not overflowed
        self._clipped_by = limit / norm if applied and limit is not None and norm > limit else 1.0
        if applied:
            if self._clipped_by < 1 and self._shards:
                torch._foreach_mul_([shard.grad for shard in self._shards], self._clipped_by)
            self._muon.step(lr)
            with self._muon.hidden_from_adam():
                self._optimizer.step_with_ready_grads()
            self._updates += 1
        self._schedule.step(self._stride)
        return Update(applied, lr, norm, scale)

    def end_schedule_in(self, steps: int) -> None:
        """Spreads what is left of the learning rate schedule over that many steps."""
        self._stride = (self.total_steps - self._schedule.num_steps) / steps

    def seek(self, steps_done: float) -> None:
        """Moves the learning rate schedule."""
        self._schedule.step(steps_done - self._schedule.num_steps)

    def statistics(self) -> Statistics:
        """Returns statistics of the new masters and of their unclipped gradient. Call it after `update`."""
        parts = [Part(shard.name, shard.tensors()["weight"], shard.grad) for shard in self._shards if shard.counted]
        parts += [Part(name, weight, trainable=False) for name, weight in self._frozen.items() if self.world.leads]
        found = summarise(parts, list(self.shapes), self.world.device, dist.group.WORLD)
        norms = {name: norm / self._clipped_by for name, norm in found.module_grad_norms.items()}
        return replace(found, grad_norm=found.grad_norm / self._clipped_by, module_grad_norms=norms)

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each fp32 weight in full, on every rank. All ranks must exhaust the iterator."""
        mine = {key: (start, tensor) for key, start, tensor in self.slices()}
        for name, shape in self.shapes.items():
            whole = torch.zeros(math.prod(shape), device=self.world.device)
            if f"weight/{name}" in mine:
                start, tensor = mine[f"weight/{name}"]
                whole[start : start + len(tensor)] = tensor
            dist.all_reduce(whole)
            yield name, whole.view(shape)

    def slices(self) -> Iterator[tuple[str, int, Tensor]]:
        """Yields this rank's share of the tensors to save: a key, the slice's start, and the slice."""
        for shard in self._shards:
            if shard.counted:
                yield from ((f"{kind}/{shard.name}", shard.start, tensor) for kind, tensor in shard.tensors().items())
        if self.world.leads:
            yield from ((f"weight/{name}", 0, weight.flatten()) for name, weight in self._frozen.items())

    def state(self) -> dict[str, Any]:
        """Returns the rest of the state to save."""
        scaler = self._scaler and {**self._scaler.state_dict(), "scale": float(self._scaler.scale)}
        schedule = {"schedule_step": self._schedule.num_steps, "schedule_stride": self._stride}
        return {**schedule, "updates": self._updates, "loss_scaler": scaler}

    @torch.no_grad()
    def load(self, read: Reader, state: dict[str, Any]) -> None:
        """Loads a state that was saved under any layout, with any number of ranks."""
        for shard in self._shards:
            for kind, tensor in shard.tensors().items():
                tensor.copy_(read(f"{kind}/{shard.name}", shard.start, shard.start + len(tensor)))
            # A precision-aware optimizer keeps the master apart, and rounds it into the parameter itself.
            local(shard.parameter).view(-1).copy_(shard.tensors()["weight"])
        if self.layout.parallel.name == "fsdp":
            self._wrapped.param_and_grad_buffer.copy_main_weights_to_model_weights()
            self._wrapped.start_param_sync(force_sync=True)
        else:
            self._optimizer.quantize_and_sync_model_params_from_main_params()
        self._updates = state["updates"]
        set_update_count(self._optimizer, self._updates)
        self.seek(state["schedule_step"])
        self._stride = state.get("schedule_stride", 1.0)
        if self._scaler and (scaler := state["loss_scaler"]):
            self._scaler.load_state_dict({**scaler, "scale": torch.tensor([scaler["scale"]])})


def _matrices(model: nn.Module) -> Iterator[str]:
    """Yields the names of the trained matrices, except the head's."""
    for name, parameter in model.named_parameters():
        is_heads = hasattr(parameter, "is_embedding_or_output_parameter")
        if parameter.ndim == 2 and parameter.requires_grad and not is_heads:
            yield name
