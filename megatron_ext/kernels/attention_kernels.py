"""Flash attention over spans of keys, in Triton. `fused_attention` launches these.

A program works for one key-value head. A `slot` is one of that head's queries: slot s is head `s % GROUP` of the group
in row `s // GROUP`. So a tile of keys is read once for the whole group, and its gradient needs no sum over heads.
The backward pass is two kernels, one over slots and one over keys, so that no two programs write to one place.
Scores are held in base 2. Offsets are int64 from a tensor's start to a tile, and int32 within it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from megatron_ext.kernels.launch import dot, loop

LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def load_heads(base: tensor, offsets: tensor, real: tensor, DIM: constexpr, WIDTH: constexpr) -> tensor:
    """Loads the heads at [n] offsets as [n, WIDTH], with zeros past DIM and where `real` is false."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(base + (offsets[:, None] + columns), real[:, None] & (columns < DIM), 0.0)


@triton.jit
def store_heads(base: tensor, offsets: tensor, real: tensor, tile: tensor, DIM: constexpr, WIDTH: constexpr) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(base + (offsets[:, None] + columns), tile.to(base.dtype.element_ty), real[:, None] & (columns < DIM))


@triton.jit
def _slots(start: tensor, GROUP: constexpr, SLOTS: constexpr) -> tuple[tensor, tensor, tensor]:
    """Returns a tile's first row, each slot's row counted from there, and each slot's head in the group."""
    slots = start % GROUP + tl.arange(0, SLOTS)
    return tl.cast(start // GROUP, tl.int64), slots // GROUP, slots % GROUP


@triton.jit
def _own_span(row: tensor, BLOCK: constexpr, CAUSAL: constexpr) -> tuple[tensor, tensor]:
    first = row // BLOCK * BLOCK
    return first, row if CAUSAL else first + (BLOCK - 1)


@triton.jit
def key_tile(
    keys: tensor, values: tensor, start: tensor, count: tensor,
    K_STRIDE: constexpr, V_STRIDE: constexpr, DIM: constexpr, WIDTH: constexpr, KEYS: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Loads the keys and values from `start` on, reading at most `count` of them."""
    index, start = tl.arange(0, KEYS), tl.cast(start, tl.int64)
    k = load_heads(keys + start * K_STRIDE, index * K_STRIDE, index < count, DIM, WIDTH)
    return k, load_heads(values + start * V_STRIDE, index * V_STRIDE, index < count, DIM, WIDTH)


@triton.jit
def _hide(scores: tensor, start: tensor, first: tensor, last: tensor, KEYS: constexpr) -> tensor:
    index = start + tl.arange(0, KEYS)[None, :]
    return tl.where((index >= first[:, None]) & (index <= last[:, None]), scores, float("-inf"))


@triton.jit
def score_tile(q: tensor, k: tensor, scale: tensor, SOFT_CAP: constexpr) -> tensor:
    scores = dot(q, tl.trans(k))
    if SOFT_CAP is not None:  # tanh(x) = 2 sigmoid(2 x) - 1
        scores = (2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores


@triton.jit
def absorb(scores: tensor, v: tensor, top: tensor, total: tensor, mixed: tensor) -> tuple[tensor, tensor, tensor]:
    """Adds one tile to the online softmax. Returns the new largest score, sum of probs and weighted sum of values."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    probs, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, total * shrink + tl.sum(probs, 1), dot(probs.to(v.dtype), v, mixed * shrink[:, None])


@triton.jit(do_not_specialize=["firsts", "lasts", "rows", "sets"])
def attention_forward(
    query: tensor, keys: tensor, values: tensor, own_keys: tensor, own_values: tensor, output: tensor, lse: tensor,
    firsts: tensor, lasts: tensor, rows: tensor, sets: tensor, scale: tensor,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr, KV_HEADS: constexpr, GROUP: constexpr,
    DIM: constexpr, WIDTH: constexpr, BLOCK: constexpr, CAUSAL: constexpr, SOFT_CAP: constexpr,
    SLOTS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    HEADS: constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(1)
    # Later rows see more keys, so they start first.
    base, row, head = _slots((tl.num_programs(0) - 1 - tl.program_id(0)) * SLOTS, GROUP, SLOTS)
    head += kv_head * GROUP
    real, at = base + row < rows, tl.minimum(base + row, rows - 1).to(tl.int32)
    q = load_heads(query + base * Q_STRIDE, row * Q_STRIDE + head * DIM, real, DIM, WIDTH)
    # `top` starts finite, so that a tile which a row can't see gives it probs of 0 and not NaN.
    top, total = tl.full([SLOTS], -1e30, tl.float32), tl.full([SLOTS], 0, tl.float32)
    mixed = tl.full([SLOTS, WIDTH], 0, tl.float32)

    first, last = tl.load(firsts + at), tl.load(lasts + at)
    stop, common_first, common_last = tl.max(last) + 1, tl.max(first), tl.min(last)
    keys, values = keys + kv_head * DIM, values + kv_head * DIM
    for start in loop(tl.min(first), stop, KEYS):
        k, v = key_tile(keys, values, start, stop - start, K_STRIDE, V_STRIDE, DIM, WIDTH, KEYS)
        scores = score_tile(q, k, scale, SOFT_CAP)
        if (common_first > start) | (common_last < start + KEYS - 1):
            scores = _hide(scores, start, first, last, KEYS)
        top, total, mixed = absorb(scores, v, top, total, mixed)

    first, last = _own_span(at, BLOCK, CAUSAL)
    begin, stop = tl.min(first), tl.max(last) + 1
    keys, values = own_keys + kv_head * DIM, own_values + kv_head * DIM
    for step in loop(sets * tl.cdiv(stop - begin, KEYS)):
        start = begin + step // sets * KEYS
        place = step % sets * rows + start
        k, v = key_tile(keys, values, place, stop - start, KV_HEADS * DIM, KV_HEADS * DIM, DIM, WIDTH, KEYS)
        scores = _hide(score_tile(q, k, scale, SOFT_CAP), start, first, last, KEYS)
        top, total, mixed = absorb(scores, v, top, total, mixed)

    store_heads(output + base * (HEADS * DIM), (row * HEADS + head) * DIM, real, mixed / total[:, None], DIM, WIDTH)
    tl.store(lse + base * HEADS + (row * HEADS + head), (top + tl.log2(total)) / LOG2_E, real)


@triton.jit
def _add_query_grad(
    total: tensor, scores: tensor, k: tensor, v: tensor, grad: tensor, log_total: tensor, expected: tensor
) -> tensor:
    score_grad = tl.exp2(scores - log_total[:, None]) * (dot(grad, tl.trans(v)) - expected[:, None])
    return dot(score_grad.to(k.dtype), k, total)


@triton.jit(do_not_specialize=["firsts", "lasts", "rows", "sets"])
def attention_query_grad(
    query: tensor, keys: tensor, values: tensor, own_keys: tensor, own_values: tensor, output: tensor, lse: tensor,
    output_grad: tensor, query_grad: tensor, expectations: tensor,
    firsts: tensor, lasts: tensor, rows: tensor, sets: tensor, scale: tensor,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr, KV_HEADS: constexpr, GROUP: constexpr,
    DIM: constexpr, WIDTH: constexpr, BLOCK: constexpr, CAUSAL: constexpr, SLOTS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Computes the queries' gradient, and fills `expectations` for `attention_key_grad`.

    A slot's expectation is its output, dotted with that output's gradient.
    """
    HEADS: constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(1)
    base, row, head = _slots((tl.num_programs(0) - 1 - tl.program_id(0)) * SLOTS, GROUP, SLOTS)
    head += kv_head * GROUP
    real, at = base + row < rows, tl.minimum(base + row, rows - 1).to(tl.int32)
    origin, slot = base * HEADS, row * HEADS + head
    q = load_heads(query + base * Q_STRIDE, row * Q_STRIDE + head * DIM, real, DIM, WIDTH)
    grad = load_heads(output_grad + origin * DIM, slot * DIM, real, DIM, WIDTH)
    expected = tl.sum(
        grad.to(tl.float32) * load_heads(output + origin * DIM, slot * DIM, real, DIM, WIDTH).to(tl.float32), 1
    )
    tl.store(expectations + origin + slot, expected, real)
    log_total = tl.load(lse + origin + slot, real, 0.0) * LOG2_E
    total = tl.full([SLOTS, WIDTH], 0, tl.float32)

    first, last = tl.load(firsts + at), tl.load(lasts + at)
    stop, common_first, common_last = tl.max(last) + 1, tl.max(first), tl.min(last)
    keys, values = keys + kv_head * DIM, values + kv_head * DIM
    for start in loop(tl.min(first), stop, KEYS):
        k, v = key_tile(keys, values, start, stop - start, K_STRIDE, V_STRIDE, DIM, WIDTH, KEYS)
        scores = score_tile(q, k, scale, None)
        if (common_first > start) | (common_last < start + KEYS - 1):
            scores = _hide(scores, start, first, last, KEYS)
        total = _add_query_grad(total, scores, k, v, grad, log_total, expected)

    first, last = _own_span(at, BLOCK, CAUSAL)
    begin, stop = tl.min(first), tl.max(last) + 1
    keys, values = own_keys + kv_head * DIM, own_values + kv_head * DIM
    for step in loop(sets * tl.cdiv(stop - begin, KEYS)):
        start = begin + step // sets * KEYS
        place = step % sets * rows + start
        k, v = key_tile(keys, values, place, stop - start, KV_HEADS * DIM, KV_HEADS * DIM, DIM, WIDTH, KEYS)
        scores = _hide(score_tile(q, k, scale, None), start, first, last, KEYS)
        total = _add_query_grad(total, scores, k, v, grad, log_total, expected)

    store_heads(query_grad + origin * DIM, slot * DIM, real, total * scale, DIM, WIDTH)


@triton.jit
def _viewers(firsts: tensor, lasts: tensor, key: tensor, BLOCK: constexpr, CAUSAL: constexpr) -> tuple[tensor, tensor]:
    """Returns the first and the last row that sees each key. If no lists are given, the keys are own keys."""
    if firsts is not None:
        first, last = tl.load(firsts + key), tl.load(lasts + key)
    else:
        block = key // BLOCK * BLOCK
        first, last = key if CAUSAL else block, block + (BLOCK - 1)
    return first, last


@triton.jit(do_not_specialize=["count"])
def attention_key_grad(
    query: tensor, keys: tensor, values: tensor, lse: tensor, output_grad: tensor, expectations: tensor,
    key_grad: tensor, value_grad: tensor, firsts: tensor, lasts: tensor, first_keys: tensor, count: tensor,
    scale: tensor,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr, KV_HEADS: constexpr, GROUP: constexpr,
    DIM: constexpr, WIDTH: constexpr, BLOCK: constexpr, CAUSAL: constexpr, ADD: constexpr,
    SLOTS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Computes the gradients of one tile of one set of `count` keys. ADD adds them to the existing values.

    `first_keys` has each row's first key, if some rows between a key's first and last viewer don't see it.
    """
    HEADS: constexpr = KV_HEADS * GROUP
    begin, kv_head = tl.program_id(0) * KEYS, tl.program_id(1)
    index, place = tl.arange(0, KEYS), tl.program_id(2).to(tl.int64) * count + begin
    first, last = _viewers(firsts, lasts, tl.minimum(begin + index, count - 1), BLOCK, CAUSAL)
    first, last = first * GROUP, last * GROUP + (GROUP - 1)  # Now slots.
    lowest, stop, common_first, common_last = tl.min(first), tl.max(last) + 1, tl.max(first), tl.min(last)
    # Most keys of a long batch are seen by no row of one chunk. Nothing is read for those, and nothing added.
    wanted = tl.where(lowest < stop, count - begin, 0)
    k, v = key_tile(keys + kv_head * DIM, values + kv_head * DIM, place, wanted, K_STRIDE, V_STRIDE, DIM, WIDTH, KEYS)
    k_total, v_total = tl.full([KEYS, WIDTH], 0, tl.float32), tl.full([KEYS, WIDTH], 0, tl.float32)

    for start in loop(lowest, stop, SLOTS):
        base, row, head = _slots(start, GROUP, SLOTS)
        head += kv_head * GROUP
        origin, slot, real = base * HEADS, row * HEADS + head, tl.arange(0, SLOTS) < stop - start
        q = load_heads(query + base * Q_STRIDE, row * Q_STRIDE + head * DIM, real, DIM, WIDTH)
        grad = load_heads(output_grad + origin * DIM, slot * DIM, real, DIM, WIDTH)
        scores = score_tile(k, q, scale, None)
        if (common_first > start) | (common_last < start + SLOTS - 1):
            scores = _hide(scores, start, first, last, SLOTS)
        if first_keys is not None:
            seen = (begin + index)[:, None] >= tl.load(first_keys + base + row, real, 0)[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        probs = tl.exp2(scores - tl.load(lse + origin + slot, real, 0.0)[None, :] * LOG2_E)
        v_total = dot(probs.to(grad.dtype), grad, v_total)
        score_grad = probs * (dot(v, tl.trans(grad)) - tl.load(expectations + origin + slot, real, 0.0)[None, :])
        k_total = dot(score_grad.to(q.dtype), q, k_total)

    origin, offsets = (place * KV_HEADS + kv_head) * DIM, index * (KV_HEADS * DIM)
    real = index < (wanted if ADD else count - begin)
    _put(key_grad + origin, offsets, real, k_total * scale, DIM, WIDTH, ADD)
    _put(value_grad + origin, offsets, real, v_total, DIM, WIDTH, ADD)


@triton.jit
def _put(
    base: tensor, offsets: tensor, real: tensor, tile: tensor, DIM: constexpr, WIDTH: constexpr, ADD: constexpr
) -> None:
    if ADD:
        tile += load_heads(base, offsets, real, DIM, WIDTH)
    store_heads(base, offsets, real, tile, DIM, WIDTH)
