"""Counts the work done on meta tensors as a GPU would launch it, and estimates an H100's time for that.

Operations, FLOPs and bytes are counts. The rates below are rough, and so every time is an estimate.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_ext.gpu_report.workload import GOING_ON
from megatron_ext.kernels.launch import Launch, watch_launches

PRODUCT_FLOPS, FLASH_FLOPS, MASKED_FLOPS, BYTES_PER_S = 700e12, 330e12, 100e12, 3e12
FP8_FLOPS, LEAST_KERNEL_S = 1320e12, 2e-6
LAUNCH_S, TARGET_LAUNCH_S = 70e-6, 20e-6  # What a launch cost a slow host, in the draft's step and the target's pass.
TINY_MATRIX_S = 4e-9  # For each matrix of a batched product of very small ones.
QUEUE = 1000  # How many launches the host can be ahead.

_HOST, _DEVICE = torch.device("cpu"), torch.device("meta")
_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_GATHERS = {"index", "index_select", "embedding", "gather"}
_FILLS = {"copy_", "zeros_like", "new_zeros", "fill_", "zero_", "ones_like"}
# Our backward pass computes the scores twice, so it has seven products where FlashAttention's has five.
_ATTENTION_PRODUCTS = {"attention_forward": 2, "attention_query_grad": 3, "attention_key_grad": 4}


class Tally(TorchDispatchMode):
    """Totals for the meta tensors' work. It refuses what would fail on a GPU: an operand left on the host.

    The host may read nothing from the device but which chains go on. It is told that `GOING_ON` of them do.
    That is a wait, and so is an upload that blocks.
    """

    def __init__(self, keys_per_query: float, launch_s: float) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.waits, self._random = 0, torch.Generator().manual_seed(0)
        self.product_flops = self.other_bytes = self.seconds = 0.0
        self._keys_per_query, self._launch_s, self._host_seconds = keys_per_query, launch_s, 0.0
        self._queue: deque[float] = deque(maxlen=QUEUE)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = operation.overloadpacket.__name__, dict(kwargs or {})
        if name == "_to_copy" and args[0].is_meta and args[0].dtype == torch.bool and options.get("device") == _HOST:
            return self._read_flags(args[0])
        if name == "_to_copy" and args[0].is_cpu and options.get("device") == _DEVICE:
            self.waits += not options.get("non_blocking")
        # torch 2.11 has this one for CUDA, but not for meta tensors.
        result = options["out"] if operation is torch.ops.aten.addmm.dtype_out else operation(*args, **options)
        options.pop("out", None)
        inputs, outputs = _tensors((args, options)), _tensors(result)
        if not any(tensor.is_meta for tensor in inputs + outputs):
            return result
        if name not in ("_to_copy", "copy_") and any(tensor.is_cpu and tensor.ndim for tensor in inputs):
            raise RuntimeError(f"{operation} mixes tensors on the host with tensors on the device.")
        if not operation.is_view and name not in _NO_WORK and any(tensor.numel() for tensor in outputs):
            self._add_operation(name, inputs, outputs)
        return result

    def _read_flags(self, flags: Tensor) -> Tensor:
        self.add("_to_copy", [flags])
        self.waits, self._host_seconds = self.waits + 1, self.seconds
        return torch.rand(flags.shape, generator=self._random) < GOING_ON

    def _add_operation(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name in ("mm", "addmm", "addmm_"):
            flops = 2 * inputs[-2].numel() * inputs[-1].shape[1]
            self.product_flops += flops
            self._launch(name, max(flops / PRODUCT_FLOPS, _bytes(inputs + outputs) / BYTES_PER_S))
        elif name.startswith("_scaled_mm"):
            flops = 2 * inputs[0].numel() * inputs[1].shape[1]
            self.product_flops += flops
            self._launch(name, flops / FP8_FLOPS)
        elif name.startswith("_scaled_dot_product_efficient_attention"):
            backward = name.endswith("backward")
            query, keys = inputs[backward : backward + 2]
            flops = (10 if backward else 4) * query.numel() * keys.shape[2]
            self._launch(name, max(flops / MASKED_FLOPS, _bytes(inputs + outputs) / BYTES_PER_S), 1 + 2 * backward)
        elif name in ("cat", "stack") and len({tensor.dtype for tensor in inputs}) > 1:
            self.add(name, inputs + outputs, launches=len(inputs))
        elif name == "index_copy_":
            self.add(name, inputs[-1:] * 2)
        else:
            read = outputs if name in _GATHERS else inputs[1:] if name in _FILLS else inputs
            self.add(name, read + outputs, len(inputs[0]) * TINY_MATRIX_S if name == "bmm" else 0)

    def add_kernel(self, launch: Launch) -> None:
        """Counts one of our Triton kernels. Each tensor among its arguments counts once, whole."""
        name, seconds = launch.kernel.__name__, 0.0
        if name in _ATTENTION_PRODUCTS:
            given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
            of_own_keys = given["firsts"] is None
            keys = len(given["keys"]) if of_own_keys else self._keys_per_query + given.get("sets", 0)
            seconds = 2 * _ATTENTION_PRODUCTS[name] * given["query"].numel() * keys / FLASH_FLOPS
        self.add(name, _tensors(launch.arguments), seconds)

    def add(self, name: str, operands: Sequence[Tensor], least_seconds: float = 0, launches: int = 1) -> None:
        """Counts work other than a matrix product."""
        self.other_bytes += _bytes(operands)
        self._launch(name, max(_bytes(operands) / BYTES_PER_S, least_seconds), launches)

    def add_causal_attention(self, query: Tensor) -> None:
        self._launch("flash_attention", 2 * query.numel() * query.shape[-2] / FLASH_FLOPS)

    def _launch(self, name: str, seconds: float, launches: int = 1) -> None:
        self.launches[name] += launches
        self._host_seconds += launches * self._launch_s
        if len(self._queue) == QUEUE:
            self._host_seconds = max(self._host_seconds, self._queue[0])
        self.seconds = max(self.seconds, self._host_seconds) + max(seconds, launches * LEAST_KERNEL_S)
        self._queue.append(self.seconds)


@contextmanager
def tallied(keys_per_query: float, launch_s: float = LAUNCH_S) -> Iterator[Tally]:
    """Meta tensors have no values, so the caller says how many keys of the context a query sees, on average.

    Two of torch's functions are one kernel on CUDA, but come apart on meta tensors. They get stand-ins.
    """
    tally = Tally(keys_per_query, launch_s)

    def rms_norm(states: Tensor, _: object, weight: Tensor, eps: float) -> Tensor:
        return _FusedNorm.apply(states, weight, tally)

    def causal_attention(query: Tensor, *_: Tensor, is_causal: bool, scale: float) -> Tensor:
        assert is_causal
        tally.add_causal_attention(query)
        return torch.empty_like(query)

    stand_ins = patch.multiple(F, rms_norm=rms_norm, scaled_dot_product_attention=causal_attention)
    with stand_ins, watch_launches(tally.add_kernel), tally:
        yield tally


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, tally: Tally) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.tally = tally
        tally.add("rms_norm", [states, states])
        return torch.empty_like(states)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        states, weight = ctx.saved_tensors
        ctx.tally.add("rms_norm_backward", [grad, states, grad, states, grad], launches=2)
        return torch.empty_like(states), torch.empty_like(weight), None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensors: Sequence[Tensor]) -> int:
    """Returns the bytes that are read. A dimension that is only broadcast is read once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tensors
    )
