"""Attention for a decoding step, in Triton: each row has one query, and its keys are in pages of a shared cache.

Every length is read on the device, so one launch serves any lengths, and a CUDA graph can replay it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megatron_ext.kernels.attention_kernels import LOG2_E, absorb, key_tile, load_heads, score_tile, store_heads
from megatron_ext.kernels.launch import launch, loop, with_dense_rows

PAGE = 64
"""The tokens in one page."""
_TILE_BYTES = 16_384


@triton.jit(do_not_specialize=["table_stride"])
def paged_attention(
    query: tensor, keys: tensor, values: tensor, sinks: tensor, output: tensor,
    table: tensor, firsts: tensor, lasts: tensor, table_stride: tensor, scale: tensor,
    Q_STRIDE: constexpr, KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WIDTH: constexpr,
    SOFT_CAP: constexpr, PAGE: constexpr, HEADS_TILE: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """A program reads one row's keys of one key-value head, once for all the query heads that share it."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, real = kv_head * GROUP + tl.arange(0, HEADS_TILE), tl.arange(0, HEADS_TILE) < GROUP
    q = load_heads(query + row * Q_STRIDE, head * DIM, real, DIM, WIDTH)
    top, total = tl.full([HEADS_TILE], -1e30, tl.float32), tl.full([HEADS_TILE], 0, tl.float32)
    if sinks is not None:  # A sink is one more score in the softmax, with no value.
        top, total = tl.load(sinks + head, real, 0.0).to(tl.float32) * LOG2_E, total + 1
    mixed = tl.full([HEADS_TILE, WIDTH], 0, tl.float32)

    first, last = tl.load(firsts + row).to(tl.int32), tl.load(lasts + row).to(tl.int32)
    for start in loop(first // KEYS * KEYS, last + 1, KEYS):
        page = tl.load(table + row * table_stride + start // PAGE)
        place = (page * KV_HEADS + kv_head) * PAGE + start % PAGE
        k, v = key_tile(keys, values, place, last + 1 - start, DIM, DIM, DIM, WIDTH, KEYS)
        index = start + tl.arange(0, KEYS)[None, :]
        scores = tl.where((index >= first) & (index <= last), score_tile(q, k, scale, SOFT_CAP), float("-inf"))
        top, total, mixed = absorb(scores, v, top, total, mixed)
    store_heads(output + row * (KV_HEADS * GROUP * DIM), head * DIM, real, mixed / total[:, None], DIM, WIDTH)


def attend_paged(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    first: Tensor,
    last: Tensor,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends from queries of [rows, heads, head_dim]. Row r sees its tokens `first[r]` to `last[r]`, both included.

    `keys` and `values` are [pages, kv_heads, PAGE, head_dim], and contiguous. `table[r]` lists the pages of row r.
    """
    (rows, heads, dim), kv_heads = query.shape, keys.shape[1]
    query, output = with_dense_rows(query), query.new_empty(query.shape)
    width, group = max(triton.next_power_of_2(dim), 16), heads // kv_heads
    # Without tensor cores, fp32 operands fill the registers.
    tile_keys = 16 if query.dtype == torch.float32 else min(_TILE_BYTES // (width * query.itemsize), PAGE)
    sizes = {"Q_STRIDE": query.stride(0), "KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "WIDTH": width}
    tile = {"PAGE": PAGE, "HEADS_TILE": max(triton.next_power_of_2(group), 16), "KEYS": tile_keys}
    arguments = (query, keys, values, sinks, output, table, first, last, table.stride(0), float(scale))
    compiling = {"num_warps": 4, "num_stages": 3, "maxnreg": 255}
    launch(paged_attention, (rows, kv_heads), *arguments, SOFT_CAP=soft_cap, **sizes, **tile, **compiling)
    return output
