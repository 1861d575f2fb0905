"""RMS norm, RoPE and SwiGLU, each one launch forward. They compute in fp32, and round once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megatron_ext.kernels.launch import launch, rows_per_program, with_dense_rows


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Applies RMS norm, scaled by `offset + weight`. Gemma's offset is 1. The weight may have a wider dtype."""
    return _Norm.apply(states, None, weight, eps, offset)


def add_rms_norm(
    states: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `states + residual`, and that sum."""
    return _Norm.apply(states, residual, weight, eps, offset)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to the split halves of [tokens, heads, head_dim], with `cos` and `sin` each [tokens, pairs].

    Element i is paired with element `pairs + i`. Any past `2 * pairs` pass through.
    """
    return _Rotate.apply(states, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`."""
    return _SwiGlu.apply(gate, up)


def _as_rows(states: Tensor) -> Tensor:
    return with_dense_rows(states.reshape(-1, states.shape[-1]))


@triton.jit
def _rows(rows: tensor, ROWS: constexpr) -> tuple[tensor, tensor]:
    """Returns this program's rows as a column of int64, and a mask of those that exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit
def _read(pointers: tensor, real: tensor) -> tensor:
    return tl.load(pointers, real, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    states: tensor, residual: tensor, weight: tensor, output: tensor, summed: tensor, scales: tensor,
    rows: tensor, eps: tensor, OFFSET: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, is_row = _rows(rows, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at, real = row * WIDTH + column, is_row & (column < WIDTH)
    x = _read(states + at, real)
    if residual is not None:
        rounded = (x + _read(residual + at, real)).to(summed.dtype.element_ty)
        tl.store(summed + at, rounded, real)
        x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(scales + row, scale, is_row)
    tl.store(output + at, x * scale * (_read(weight + column, column < WIDTH) + OFFSET), real)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    states: tensor, weight: tensor, scales: tensor, output_grad: tensor, sum_grad: tensor,
    states_grad: tensor, weight_grads: tensor,
    rows: tensor, OFFSET: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Each program writes its rows' partial sum of the weight's gradient to its own row of `weight_grads`."""
    row, is_row = _rows(rows, ROWS)
    scale, along = _read(scales + row, is_row), tl.full([ROWS, 1], 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at, real = row * WIDTH + column, is_row & (column < WIDTH)
        weighted = _read(output_grad + at, real) * (_read(weight + column, column < WIDTH) + OFFSET)
        along += tl.sum(weighted * _read(states + at, real), 1, keep_dims=True)
    along *= scale / WIDTH
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at, real = row * WIDTH + column, is_row & (column < WIDTH)
        unit, grad = _read(states + at, real) * scale, _read(output_grad + at, real)
        result = (grad * (_read(weight + column, column < WIDTH) + OFFSET) - unit * along) * scale
        if sum_grad is not None:
            result += _read(sum_grad + at, real)
        tl.store(states_grad + at, result, real)
        partial_sum = tl.sum(grad * unit, 0, keep_dims=True)
        tl.store(weight_grads + tl.program_id(0).to(tl.int64) * WIDTH + column, partial_sum, column < WIDTH)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float) -> Any:
        width = states.shape[-1]
        if weight.shape != (width,) or (residual is not None and residual.shape != states.shape):
            raise ValueError(f"A norm's weight and residual must fit its states, {states.shape}.")
        states, weight, rows = states.contiguous(), weight.contiguous(), states.numel() // width
        output, scales = torch.empty_like(states), states.new_empty(rows, dtype=torch.float32)
        residual, summed = (None, None) if residual is None else (residual.contiguous(), torch.empty_like(states))
        columns = triton.next_power_of_2(width)
        tile = {"ROWS": rows_per_program(columns, max(2048 // columns, 1)), "COLUMNS": columns}
        arguments = (states, residual, weight, output, summed, scales, rows, eps)
        grid, warps = (triton.cdiv(rows, tile["ROWS"]),), min(max(columns // 512, 4), 16)
        launch(norm_forward, grid, *arguments, OFFSET=offset, WIDTH=width, **tile, num_warps=warps)
        ctx.save_for_backward(states if summed is None else summed, weight, scales)
        ctx.offset, ctx.added = offset, summed is not None
        ctx.set_materialize_grads(False)
        return output if summed is None else (output, summed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, sum_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return sum_grad, sum_grad if ctx.added else None, None, None, None
        states, weight, scales = ctx.saved_tensors
        rows, width = len(scales), len(weight)
        columns = min(triton.next_power_of_2(width), 1024)
        tile = {"ROWS": rows_per_program(columns, min(8192 // columns, 64)), "COLUMNS": columns}
        grid = (triton.cdiv(rows, tile["ROWS"]),)
        states_grad, partial_sums = torch.empty_like(states), scales.new_empty(*grid, width)
        grads = (grad.contiguous(), None if sum_grad is None else sum_grad.contiguous(), states_grad, partial_sums)
        arguments = (states, weight, scales, *grads, rows)
        launch(norm_backward, grid, *arguments, OFFSET=ctx.offset, WIDTH=width, **tile, num_warps=8)
        return states_grad, states_grad if ctx.added else None, partial_sums.sum(0), None, None


@triton.jit(do_not_specialize=["count"])
def rotation(
    states: tensor, cos: tensor, sin: tensor, output: tensor, count: tensor,
    STRIDE: constexpr, COS_STRIDE: constexpr, SIN_STRIDE: constexpr, HEADS: constexpr, DIM: constexpr,
    PAIRS: constexpr, BACKWARD: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Rotates rows, each one head of one token. The gradient of a rotation is the inverse rotation."""
    row, is_row = _rows(count, ROWS)
    token, column = row // HEADS, tl.arange(0, COLUMNS)[None, :]
    states, output = states + token * STRIDE + row % HEADS * DIM + column, output + row * DIM + column
    real = is_row & (column < PAIRS)
    c, s = _read(cos + token * COS_STRIDE + column, real), _read(sin + token * SIN_STRIDE + column, real)
    if BACKWARD:
        s = -s
    low, high = _read(states, real), _read(states + PAIRS, real)
    tl.store(output, low * c - high * s, real)
    tl.store(output + PAIRS, high * c + low * s, real)
    for start in tl.static_range(2 * PAIRS, DIM, COLUMNS):
        rest = is_row & (start + column < DIM)
        tl.store(output + start, tl.load(states + start, rest), rest)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    (tokens, heads, dim), pairs = states.shape, cos.shape[1]
    if not cos.shape == sin.shape == (tokens, pairs) or 2 * pairs > dim:
        raise ValueError(f"Angles of {cos.shape} and {sin.shape} don't fit states of {states.shape}.")
    states, cos, sin = map(with_dense_rows, (states, cos, sin))
    output, columns = states.new_empty(states.shape), triton.next_power_of_2(pairs)
    rows = rows_per_program(columns, max(1024 // columns, 1))
    strides = {"STRIDE": states.stride(0), "COS_STRIDE": cos.stride(0), "SIN_STRIDE": sin.stride(0)}
    sizes = {"HEADS": heads, "DIM": dim, "PAIRS": pairs, "ROWS": rows, "COLUMNS": columns}
    grid = (triton.cdiv(tokens * heads, rows),)
    launch(rotation, grid, states, cos, sin, output, tokens * heads, BACKWARD=backward, **strides, **sizes)
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, backward=True), None, None


@triton.jit(do_not_specialize=["rows"])
def swiglu_forward(
    gate: tensor, up: tensor, output: tensor, rows: tensor,
    GATE_STRIDE: constexpr, UP_STRIDE: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, is_row = _rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = is_row & (column < WIDTH)
    g, u = _read(gate + row * GATE_STRIDE + column, real), _read(up + row * UP_STRIDE + column, real)
    tl.store(output + row * WIDTH + column, g * tl.sigmoid(g) * u, real)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward(
    gate: tensor, up: tensor, output_grad: tensor, gate_grad: tensor, up_grad: tensor, rows: tensor,
    GATE_STRIDE: constexpr, UP_STRIDE: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row, is_row = _rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, real = row * WIDTH + column, is_row & (column < WIDTH)
    g, u = _read(gate + row * GATE_STRIDE + column, real), _read(up + row * UP_STRIDE + column, real)
    grad, opening = _read(output_grad + at, real), tl.sigmoid(g)
    tl.store(gate_grad + at, grad * u * opening * (1 + g * (1 - opening)), real)
    tl.store(up_grad + at, grad * g * opening, real)


def _over_gates(kernel: Any, gate: Tensor, up: Tensor, *others: Tensor) -> None:
    if gate.shape != up.shape:
        raise ValueError(f"A gate of {gate.shape} doesn't fit values of {up.shape}.")
    gate, up = _as_rows(gate), _as_rows(up)
    rows, width = gate.shape
    columns = min(triton.next_power_of_2(width), 1024)
    tile = {"ROWS": rows_per_program(columns, 2048 // columns), "COLUMNS": columns}
    grid = (triton.cdiv(rows, tile["ROWS"]), triton.cdiv(width, columns))
    launch(
        kernel, grid, gate, up, *others, rows, GATE_STRIDE=gate.stride(0), UP_STRIDE=up.stride(0), WIDTH=width, **tile
    )


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        output = gate.new_empty(gate.shape)
        _over_gates(swiglu_forward, gate, up, output)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _over_gates(swiglu_backward, gate, up, grad.contiguous(), *grads)
        return grads
