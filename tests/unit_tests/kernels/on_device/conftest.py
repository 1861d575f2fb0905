"""Tests that run Triton kernels: on a GPU, or with TRITON_INTERPRET=1, as `test_interpreter.py` runs them."""

import functools
import importlib
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import Autotuner, interpreter

from megatron_ext.kernels.launch import INTERPRETED, loop

collect_ignore_glob = [] if INTERPRETED or torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """Most of the interpreter's time goes on work that it repeats or throws away."""
    if not INTERPRETED:
        return
    # flash-linear-attention would time several tiles of each kernel, which needs a GPU.
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0.0]
    Autotuner.check_disk_cache = lambda _, __, ___, benchmark: benchmark()
    for name in ("common.chunk_delta_h", "gated_delta_rule.fused_recurrent"):
        vars(importlib.import_module(f"fla.ops.{name}"))["range"] = range_of_tensors
    # It patches all of triton.language at each launch, and at each call within a kernel.
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda _: None
    # It does all integer arithmetic again in 64 bits, for an assertion that it then skips.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # It builds a table of all types for each conversion.
    convert, known = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: convert(kind) if kind.scalar.is_ptr() else known(kind.scalar)
    # It converts between bf16 and fp32 bit by bit, where a shift gives the same, and gets subnormals right.
    interpreter._convert_float = functools.partial(convert_float, interpreter._convert_float)


def range_of_tensors(*bounds):
    """A compiled loop over bounds from data counts in tensors, which flash-linear-attention relies on."""
    if not any(isinstance(bound, tl.tensor) for bound in bounds):
        return range(*bounds)
    return (tl.full([], step, tl.int32) for step in loop(*bounds))


def convert_float(convert, data, source, target, rounding):
    if rounding is None and source.is_bf16() and target.is_fp32():
        return data.view(np.uint16).astype(np.uint32) << 16
    if rounding is None and source.is_fp32() and target.is_bf16():
        return (data.view(np.uint32) >> 16).astype(np.uint16)
    if source.is_fp32() and target.is_fp8e4nv():  # Its own loses the carry when a value rounds up to a power of two.
        return torch.from_numpy(data).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return convert(data, source, target, rounding)
