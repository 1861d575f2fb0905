"""The work around the experts' grouped products, in Triton: one pass after each product, and no backward pass."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megatron_ext.kernels.launch import launch, rows_per_program

_COLUMNS = 512


@triton.jit(do_not_specialize=["rows"])
def clamped_gate(
    projected: tensor, biases: tensor, experts: tensor, output: tensor, rows: tensor, alpha: tensor, limit: tensor,
    WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS)[None, :]
    real, expert = (row < rows) & (column < 2 * WIDTH), tl.load(experts + row, row < rows, 0).to(tl.int64)
    both = tl.load(projected + row * 2 * WIDTH + column, real, 0.0).to(tl.float32)
    both += tl.load(biases + expert * 2 * WIDTH + column, real, 0.0).to(tl.float32)
    gate, up = tl.split(tl.reshape(both, [ROWS, COLUMNS, 2]))
    gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(output + row * WIDTH + column, (up + 1) * gate * tl.sigmoid(gate * alpha), (row < rows) & (column < WIDTH))


def clamped_swiglu(projected: Tensor, biases: Tensor, experts: Tensor, alpha: float, limit: float) -> Tensor:
    """Applies gpt-oss's activation to [rows, 2 x width] of interleaved gates and values. Returns [rows, width].

    Row r first gets the bias `biases[experts[r]]`.
    """
    rows, width = len(projected), projected.shape[1] // 2
    output, tile_rows = projected.new_empty(rows, width), rows_per_program(2 * _COLUMNS, 2)
    grid = (triton.cdiv(rows, tile_rows), triton.cdiv(width, _COLUMNS))
    arguments = (projected.contiguous(), biases.contiguous(), experts, output, rows, float(alpha), float(limit))
    launch(clamped_gate, grid, *arguments, WIDTH=width, ROWS=tile_rows, COLUMNS=_COLUMNS)
    return output


@triton.jit(do_not_specialize=["tokens"])
def weighted_sum(
    results: tensor, places: tensor, weights: tensor, biases: tensor, experts: tensor, output: tensor, tokens: tensor,
    CHOICES: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_token = token < tokens
    real, total = is_token & (column < WIDTH), tl.full([ROWS, COLUMNS], 0, tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        result = tl.load(results + tl.load(places + pair, is_token, 0) * WIDTH + column, real, 0.0).to(tl.float32)
        if biases is not None:
            result += tl.load(biases + tl.load(experts + pair, is_token, 0) * WIDTH + column, real, 0.0).to(tl.float32)
        total += result * tl.load(weights + pair, is_token, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + column, total, real)


def combine(results: Tensor, places: Tensor, weights: Tensor, biases: Tensor | None, experts: Tensor) -> Tensor:
    """Returns each token's weighted sum of its experts' results, [tokens, width].

    `places`, `weights` and `experts` are [tokens, choices]. A choice's result is the row `places` of `results`, plus
    its expert's row of `biases`.
    """
    (tokens, choices), width = weights.shape, results.shape[1]
    output, tile_rows = results.new_empty(tokens, width), rows_per_program(_COLUMNS, 2)
    grid = (triton.cdiv(tokens, tile_rows), triton.cdiv(width, _COLUMNS))
    inputs = (None if part is None else part.contiguous() for part in (results, places, weights, biases, experts))
    launch(weighted_sum, grid, *inputs, output, tokens, CHOICES=choices, WIDTH=width, ROWS=tile_rows, COLUMNS=_COLUMNS)
    return output
