"""The head's losses on the fused path: one launch gives each row's loss, its rank and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megatron_ext.kernels.launch import INTERPRETED, launch, rows_per_program
from megatron_ext.kernels.torch_losses import HARD_SHARE, LAMBDA_DECAY

_LAMBDA_DECAY, _HARD_SHARE = constexpr(LAMBDA_DECAY), constexpr(HARD_SHARE)
_COLUMNS = 4096  # Each thread gets at least one vector, so that no logit is read by one thread and written by another.


def score(
    loss: str,
    logits: Tensor,
    teacher: Tensor | None,
    wanted: Tensor,
    places: Tensor,
    top_k: int,
    rates: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `Kernels.score`."""
    rows, vocabulary = logits.shape
    if not logits.is_contiguous() or (teacher is not None and teacher.shape[1] != vocabulary) or len(places) != rows:
        raise ValueError(f"Logits of {logits.shape} must be contiguous, and fit their teacher and their places.")
    losses = logits.new_empty(rows, dtype=torch.float32)
    hit, near = (logits.new_empty(rows, dtype=torch.bool) for _ in range(2))
    columns = min(triton.next_power_of_2(vocabulary), _COLUMNS) if INTERPRETED else _COLUMNS
    tile = {"ROWS": rows_per_program(columns, 1), "COLUMNS": columns}
    labels = (None if teacher is None else teacher.contiguous(), wanted.contiguous(), places.contiguous())
    arguments = (logits, *labels, losses, hit, near, rates, rows, top_k)
    launch(head_loss, (triton.cdiv(rows, tile["ROWS"]),), *arguments, LOSS=loss, SIZE=vocabulary, **tile, num_warps=8)
    return losses, hit, near


@triton.jit
def _logits_at(logits: tensor, column: tensor, is_row: tensor, SIZE: constexpr) -> tensor:
    found = tl.load(logits + column, is_row & (column < SIZE), 0.0).to(tl.float32)
    return tl.where(column < SIZE, found, float("-inf"))


@triton.jit
def _survey(
    logits: tensor, token: tensor, own: tensor, is_row: tensor, SIZE: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns four statistics for each row.

    They are the largest logit, the log of the sum of `exp(logit - largest)`, the number of logits above the `token`'s
    `own`, and whether an earlier token ties with it.
    """
    top, total = tl.full([ROWS, 1], -1e30, tl.float32), tl.full([ROWS, 1], 0, tl.float32)
    counts = tl.full([ROWS, COLUMNS], 0, tl.int32)  # The lowest bit marks a tie, since a second tile would spill.
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = _logits_at(logits, column, is_row, SIZE)
        new_top = tl.maximum(top, tl.max(x, 1, keep_dims=True))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), 1, keep_dims=True)
        top = new_top
        counts += tl.where(x <= own, 0, 2)  # This comparison keeps NaN from ever counting as a hit.
        counts |= ((x == own) & (column < token)).to(tl.int32)
    return top, tl.log(total), tl.sum(counts >> 1, 1, keep_dims=True), tl.max(counts & 1, 1, keep_dims=True)


@triton.jit
def _acceptance(
    logits: tensor, teacher: tensor, top: tensor, log_total: tensor, is_row: tensor,
    SIZE: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Returns the sum of min(p, q), and the sum of q where it is below p."""
    rate, below = tl.full([ROWS, COLUMNS], 0, tl.float32), tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        q = tl.exp(_logits_at(logits, column, is_row, SIZE) - top - log_total)
        p = tl.load(teacher + column, is_row & (column < SIZE), 0.0).to(tl.float32)
        rate += tl.minimum(p, q, propagate_nan=tl.PropagateNan.ALL)
        below += tl.where(q < p, q, 0.0)
    return tl.sum(rate, 1, keep_dims=True), tl.sum(below, 1, keep_dims=True)


@triton.jit(do_not_specialize=["wanted", "places", "rows", "top_k"])
def head_loss(
    logits: tensor, teacher: tensor, wanted: tensor, places: tensor, losses: tensor, hit: tensor, near: tensor,
    rates: tensor, rows: tensor, top_k: tensor, LOSS: constexpr, SIZE: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Scores the rows. Each is read two or three times, but from the GPU's cache after the first."""
    LK: constexpr = LOSS == "lk_alpha" or LOSS == "lk_lambda"
    HARD: constexpr = LOSS == "hard_cross_entropy" or LOSS == "dspark"
    tl.static_assert(LOSS == "cross_entropy" or (LK or HARD), "Unknown loss.")
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < rows
    place = tl.load(places + row, is_row, 0).to(tl.int64)
    logits, token = logits + row * SIZE, tl.load(wanted + place, is_row, -1)
    own = tl.load(logits + token, token >= 0, 0.0).to(tl.float32)
    top, log_total, above, tied = _survey(logits, token, own, is_row, SIZE, ROWS, COLUMNS)
    tl.store(hit + row, (token >= 0) & (above + tied == 0), is_row)
    tl.store(near + row, (token >= 0) & (above < top_k), is_row)
    if rates is not None or (LK or LOSS == "dspark"):
        rate, below = _acceptance(logits, teacher + place * SIZE, top, log_total, is_row, SIZE, ROWS, COLUMNS)
        floored, blend = tl.maximum(rate, 1e-12, propagate_nan=tl.PropagateNan.ALL), tl.exp(-rate * _LAMBDA_DECAY)
    if rates is not None:
        tl.store(rates + row, rate, is_row)
    known = (token >= 0).to(tl.float32)
    tl.debug_barrier()  # Every thread has read what it needs before any writes.

    entropies = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, SIZE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        real = is_row & (column < SIZE)
        log_q = tl.where(real, tl.load(logits + column, real, 0.0).to(tl.float32) - top - log_total, 0.0)
        q = tl.exp(log_q)
        if LOSS != "hard_cross_entropy":
            p = tl.load(teacher + place * SIZE + column, real, 0.0).to(tl.float32)
        if HARD:
            grad = q * known - (column == token).to(tl.float32)
        else:
            entropies -= p * log_q
            grad = q - p
        if LK or LOSS == "dspark":
            rejection_grad = q * below - tl.where(q < p, q, 0.0)
        if LK:
            grad = rejection_grad / floored if LOSS == "lk_alpha" else blend * grad + (1 - blend) * rejection_grad
        if LOSS == "dspark":
            grad = grad * _HARD_SHARE + rejection_grad * (2 - 2 * _HARD_SHARE)
        tl.store(logits + column, grad, real)

    loss = (top - own + log_total) * known if HARD else tl.sum(entropies, 1, keep_dims=True)
    if LK:
        loss = -tl.log(floored) if LOSS == "lk_alpha" else blend * loss + (1 - blend) * (1 - rate)
    if LOSS == "dspark":
        loss = loss * _HARD_SHARE + (1 - rate) * (2 - 2 * _HARD_SHARE)
    tl.store(losses + row, loss, is_row)
