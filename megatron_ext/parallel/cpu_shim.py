"""Lets the real megatron-core run on a CPU, so that CI and a cluster share one training path.

Its modules, and only they, see a `torch` in which "cuda" means the CPU and streams do nothing.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import _coalescing_manager
from torch.distributed.device_mesh import DeviceMesh

_FSDP_BUFFERS = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
_patches = contextlib.ExitStack()


class _Idle:
    """A stream or an event. A CPU's work is done when the call returns, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> type["_Idle"]:
        return _Idle


class _Overlay(ModuleType):
    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, __getattr__=functools.partial(getattr, module))


class _DeviceType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.device)

    def __call__(cls, device: Any, *index: Any) -> torch.device:
        return torch.device("cpu") if str(device).startswith(("cuda", "cpu")) else torch.device(device, *index)


_Device = _DeviceType("device", (), {})


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, device=None, **kwargs: factory(*args, device=device and _Device(device), **kwargs)


def _when_megatron_calls(owner: type, name: str, instead: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        from_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
        return instead(original, *args, **kwargs) if from_megatron else original(*args, **kwargs)

    _patches.enter_context(patch.object(owner, name, method))


def _type_name(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """megatron-core sorts parameters by names such as `torch.cuda.HalfTensor`."""
    result = original(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _gather_at_once(group: Any, async_ops: bool = False) -> Any:
    """Makes FSDP's gathers synchronous.

    FSDP never waits for some of them, and relies on CUDA's streams to order them before it changes their memory.
    Gloo's threads have no such order.
    """
    return _coalescing_manager(group)


def install() -> None:
    """Patches the megatron modules that have been imported so far."""
    idle = dict.fromkeys(["Stream", "Event", "current_stream", "default_stream", "synchronize"], _Idle)
    cuda = _Overlay(torch.cuda, current_device=lambda: "cpu", stream=contextlib.nullcontext, **idle)
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")}
    overlay = _Overlay(torch, cuda=cuda, device=_Device, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            _patches.enter_context(patch.object(module, "torch", overlay))
    _patches.enter_context(patch(f"{_FSDP_BUFFERS}._coalescing_manager", _gather_at_once))
    _when_megatron_calls(torch.Tensor, "cuda", lambda _, tensor, *args, **kwargs: tensor)
    _when_megatron_calls(torch.Tensor, "record_stream", lambda *args: None)
    _when_megatron_calls(torch.Tensor, "type", _type_name)
    _when_megatron_calls(DeviceMesh, "from_group", lambda make, group, device_type, **rest: make(group, "cpu", **rest))


def remove() -> None:
    """Gives megatron-core the real torch again."""
    _patches.close()
