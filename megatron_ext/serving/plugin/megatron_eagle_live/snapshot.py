"""A copy of some modules' state, with which a load can be checked and undone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .drafts import is_finite

_REGISTERS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


@dataclass(frozen=True)
class _Held:
    """One tensor of a module."""

    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor
    memory: Tensor
    """An alias of the tensor's memory, which stays if the tensor is given another."""
    values: Tensor
    """A copy on the host, since vLLM has given the GPU's spare memory to its KV cache."""

    @property
    def present(self) -> Any:
        return getattr(self.module, self.attribute, None)


class Snapshot:
    """The attributes and tensors of the modules, apart from their KV caches."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._attributes = {module: _attributes_of(module) for module in modules.values()}
        self._held = [
            _Held(f"{name}.{attribute}", module, attribute, tensor, tensor.data, tensor.data.to("cpu", copy=True))
            for name, module in modules.items()
            for attribute, tensor in _tensors_of(module)
        ]

    @torch.inference_mode()
    def keep_addresses(self) -> None:
        """Moves each tensor that was built anew into the memory that it had, which CUDA graphs go on reading."""
        for held in self._held:
            new, memory = held.present, held.memory
            if not isinstance(new, Tensor) or _kind(new) != _kind(memory):
                raise RuntimeError(f"vLLM's reload changed the shape, dtype or device of {held.name}")
            if new.data_ptr() != memory.data_ptr():
                memory.copy_(new)
                held.tensor.data = memory
                setattr(held.module, held.attribute, held.tensor)

    def require_finite(self) -> None:
        """Raises if a tensor that was finite no longer is, as when a load leaves part of one unwritten."""
        for held in self._held:
            if not is_finite(held.memory) and is_finite(held.values):
                raise RuntimeError(f"vLLM's reload left {held.name} not finite")

    def first_changed(self) -> str | None:
        """Returns the name of a tensor whose bits have changed, or None."""
        return next((one.name for one in self._held if not torch.equal(_bits(one.memory), _bits(one.values))), None)

    @torch.inference_mode()
    def restore(self) -> None:
        """Puts everything back. It allocates nothing on a GPU, so it works after a load has run out of memory."""
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
        for held in self._held:
            held.tensor.data = held.memory
            held.memory.copy_(held.values)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    return vars(module) | {name: vars(module)[name].copy() for name in _REGISTERS}


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, value in (module._parameters | module._buffers | vars(module)).items():
        if isinstance(value, Tensor) and not value.is_meta and "kv_cache" not in name:
            yield name, value


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bits(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().flatten().view(torch.uint8)
