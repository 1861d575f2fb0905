"""Tests that run Triton kernels: on a GPU, or with TRITON_INTERPRET=1, as `test_interpreter.py` runs them."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from megatron_ext.kernels.launch import INTERPRETED

collect_ignore_glob = [] if INTERPRETED or torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """Most of the interpreter's time goes on work that it repeats or throws away."""
    if not INTERPRETED:
        return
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


def convert_float(convert, data, source, target, rounding):
    if rounding is None and source.is_bf16() and target.is_fp32():
        return data.view(np.uint16).astype(np.uint32) << 16
    if rounding is None and source.is_fp32() and target.is_bf16():
        return (data.view(np.uint32) >> 16).astype(np.uint16)
    return convert(data, source, target, rounding)
