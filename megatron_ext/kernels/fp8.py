"""Matrix products in FP8, with a scale for each row of both operands, so no row's result depends on another row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.language import constexpr, tensor

from megatron_ext.kernels.fused_attention import capability
from megatron_ext.kernels.launch import launch, with_dense_rows

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16
"""Both dimensions of a weight must be multiples of this."""
_LARGEST, _LEAST_PEAK = constexpr(448.0), constexpr(1e-12)


class Quantised(NamedTuple):
    """A matrix that is about `values * scales`."""

    values: Tensor
    """The FP8 values, [rows, width]."""
    scales: Tensor
    """Each row's fp32 scale, [rows, 1]."""


def has_fp8(device: torch.device) -> bool:
    """Returns whether the device multiplies in FP8, as Ada, Hopper and later do. Others emulate the rounding."""
    return device.type != "cpu" and capability(device) >= (8, 9)


def quantise_in_torch(rows: Tensor, gate: Tensor | None = None) -> Quantised:
    """Quantises [rows, width]. With a `gate`, it quantises `silu(gate) * rows`."""
    wide = rows.float() if gate is None else F.silu(gate.float()) * rows
    scales = wide.abs().amax(1, keepdim=True).clamp(min=_LEAST_PEAK.value) / _LARGEST.value
    return Quantised((wide / scales).to(FP8), scales)


@triton.jit
def quantise_rows(
    source: tensor, gate: tensor, values: tensor, scales: tensor,
    STRIDE: constexpr, GATE_STRIDE: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    wide = tl.load(source + row * STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
    if gate is not None:
        opening = tl.load(gate + row * GATE_STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
        wide *= opening * tl.sigmoid(opening)
    scale = tl.maximum(tl.max(tl.abs(wide)), _LEAST_PEAK) / _LARGEST
    tl.store(values + row * WIDTH + column, (wide * (1 / scale)).to(tl.float8e4nv), column < WIDTH)
    tl.store(scales + row, scale)


def quantise_fused(rows: Tensor, gate: Tensor | None = None) -> Quantised:
    """Works as `quantise_in_torch`, in one launch, so SwiGLU's result is never written in 16 bits."""
    rows, gate = with_dense_rows(rows), None if gate is None else with_dense_rows(gate)
    (count, width), columns = rows.shape, triton.next_power_of_2(rows.shape[1])
    result = Quantised(rows.new_empty(count, width, dtype=FP8), rows.new_empty(count, 1, dtype=torch.float32))
    strides = {"STRIDE": rows.stride(0), "GATE_STRIDE": 0 if gate is None else gate.stride(0)}
    warps = min(max(columns // 1024, 4), 16)
    launch(quantise_rows, (count,), rows, gate, *result, **strides, WIDTH=width, COLUMNS=columns, num_warps=warps)
    return result


def multiply(rows: Quantised, weight: Quantised, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns `rows @ weight.T + bias`."""
    if not has_fp8(rows.values.device):
        product = F.linear(rows.values.float(), weight.values.float()).mul_(rows.scales).mul_(weight.scales.T)
        return (product if bias is None else product.add_(bias)).to(dtype)
    # With a scale for each row, torch gives only bf16.
    operands = (rows.values, weight.values.T, rows.scales, weight.scales.T, None if bias is None else bias.bfloat16())
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True).to(dtype)
