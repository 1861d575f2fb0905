"""Attention on the fused path: one launch forward for all conversations, and no mask in memory."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from megatron_ext.kernels.attention_kernels import attention_forward, attention_key_grad, attention_query_grad
from megatron_ext.kernels.launch import INTERPRETED, launch, with_dense_rows
from megatron_ext.kernels.spans import Context, OwnKeys, Spans

HEAD_DIMS = range(8, 257, 8)


class Tile(NamedTuple):
    """The tile sizes of one program, and its compiler options."""

    SLOTS: int
    KEYS: int
    num_warps: int
    num_stages: int
    maxnreg: int = 255
    """The most registers that a thread can have. By default the assembler spills some, to fit more programs on a core.
    """


# Each entry has the tiles for the forward pass, the query gradient and the key gradient. Its key is the widest head
# that it serves.
_HOPPER = {
    64: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
    120: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),  # A padded head's masks need registers too.
    128: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),  # Timed on an H100.
    256: (Tile(64, 32, 8, 2), Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
}
_OTHERS = {  # These fit the 99 KB of shared memory that the smallest cards have.
    64: (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(32, 64, 8, 3)),
    128: (Tile(128, 32, 8, 3), Tile(64, 32, 4, 2), Tile(32, 64, 8, 2)),
    256: (Tile(64, 32, 8, 2), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}
_FP32 = (Tile(16, 16, 8, 2), Tile(16, 16, 8, 2), Tile(16, 16, 8, 1))  # Without tensor cores, operands fill registers.
_INTERPRETER = (Tile(256, 256, 1, 1),) * 3


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """Returns the device's compute capability. The meta device counts as an H100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def tiles_for(query: Tensor) -> tuple[Tile, ...]:
    if INTERPRETED:
        return _INTERPRETER
    if query.dtype == torch.float32:
        return _FP32
    table = _HOPPER if capability(query.device)[0] in (9, 10) else _OTHERS
    return table[min(widest for widest in table if widest >= query.shape[2])]


def attend(query: Tensor, context: Context, spans: Spans, own: OwnKeys | None = None) -> Tensor:
    """Attends from [rows, heads, head_dim]. One softmax covers each row's span of the context and its own keys."""
    own = own or _no_own_keys(query, context)
    return _Attend.apply(query, context.keys, context.values, own.keys, own.values, context.grads, spans, own)


def attend_forward(
    query: Tensor, context: Context, spans: Spans, scale: float | None = None, soft_cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Runs `attend` for a frozen model. It also returns the scores' log-sum-exp, [rows, heads] in fp32.

    A score is `scale * q . k`, and then `soft_cap * tanh(score / soft_cap)`. The default scale is `head_dim ** -0.5`.
    """
    return _Call(query, context, spans, _no_own_keys(query, context), scale).forward(soft_cap)


def _no_own_keys(query: Tensor, context: Context) -> OwnKeys:
    empty = query.new_empty(0, len(query), *context.keys.shape[1:])
    return OwnKeys(empty, empty)


class _Call:
    """The operands of one attention, laid out as the kernels read them."""

    def __init__(self, query: Tensor, context: Context, spans: Spans, own: OwnKeys, scale: float | None = None) -> None:
        (self.rows, self.heads, dim), self.kv_heads = query.shape, context.keys.shape[1]
        if dim not in HEAD_DIMS or self.heads % self.kv_heads or context.keys.shape[1:] != context.values.shape[1:]:
            raise ValueError(f"No attention kernel for {query.shape}, {context.keys.shape}, {context.values.shape}.")
        if len(spans.last) != self.rows or own.keys.shape[1] != self.rows or self.rows % own.block:
            raise ValueError(f"{self.rows} queries need as many spans and own keys, in whole blocks of {own.block}.")
        self.query, self.keys, self.values = map(with_dense_rows, (query, context.keys, context.values))
        self.own_keys, self.own_values = own.keys.contiguous(), own.values.contiguous()
        self.spans, self.scale, self.tiles = spans, dim**-0.5 if scale is None else float(scale), tiles_for(query)
        self.constants = {
            "Q_STRIDE": self.query.stride(0),
            "K_STRIDE": self.keys.stride(0),
            "V_STRIDE": self.values.stride(0),
            "KV_HEADS": self.kv_heads,
            "GROUP": self.heads // self.kv_heads,
            "DIM": dim,
            "WIDTH": max(triton.next_power_of_2(dim), 16),
            "BLOCK": own.block,
            "CAUSAL": own.causal,
        }

    def forward(self, soft_cap: float | None = None) -> tuple[Tensor, Tensor]:
        output = self.query.new_empty(self.query.shape)
        lse = self.query.new_empty(self.rows, self.heads, dtype=torch.float32)
        self._over_slots(attention_forward, self.tiles[0], output, lse, SOFT_CAP=soft_cap)
        return output, lse

    def backward(
        self, output: Tensor, lse: Tensor, grad: Tensor, sums: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the query, the context and the own keys. The context's go into `sums`, if given."""
        query_grad, expectations = torch.empty_like(output), torch.empty_like(lse)
        self._over_slots(attention_query_grad, self.tiles[1], output, lse, grad, query_grad, expectations)
        results = (lse, grad, expectations)
        context_grads = self._over_keys(self.keys[None], self.values[None], results, self._viewers(), sums)
        own_grads = self._over_keys(self.own_keys, self.own_values, results, [None] * 3, None)
        return query_grad, *((None, None) if sums else (grad[0] for grad in context_grads)), *own_grads

    def _viewers(self) -> list[Tensor | None]:
        """Inverts the spans. Returns the first and the last row that sees each key, and then `first_keys`."""
        spans, name = self.spans, ("viewers", len(self.keys))
        if name not in spans.derived:
            keys = torch.arange(len(self.keys), dtype=torch.int32, device=self.keys.device)
            first = torch.searchsorted(spans.last, keys, out_int32=True)
            rising = spans.first.flip(0).cummin(0).values.flip(0) if spans.first_falls else spans.first
            spans.derived[name] = [first, torch.searchsorted(rising, keys, out_int32=True, right=True) - 1]
        return [*spans.derived[name], spans.first if spans.first_falls else None]

    def _over_slots(self, kernel: Any, tile: Tile, *results: Tensor, **constants: Any) -> None:
        grid = (triton.cdiv(self.rows * self.heads // self.kv_heads, tile.SLOTS), self.kv_heads)
        operands = (self.query, self.keys, self.values, self.own_keys, self.own_values)
        seen = (self.spans.first, self.spans.last, self.rows, len(self.own_keys))
        launch(kernel, grid, *operands, *results, *seen, self.scale, **self.constants, **constants, **tile._asdict())

    def _over_keys(
        self, keys: Tensor, values: Tensor, results: Any, viewers: Any, sums: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        (sets, count), tile = keys.shape[:2], self.tiles[2]
        grads = sums or (keys.new_empty(keys.shape), values.new_empty(values.shape))
        own_strides = dict.fromkeys(["K_STRIDE", "V_STRIDE"], self.kv_heads * keys.shape[3])
        constants = self.constants | (own_strides if viewers[0] is None else {}) | tile._asdict()
        grid = (triton.cdiv(count, tile.KEYS), self.kv_heads, sets)
        arguments = (self.query, keys, values, *results, *grads, *viewers, count, self.scale)
        launch(attention_key_grad, grid, *arguments, ADD=sums is not None, **constants)
        return grads


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, keys, values, own_keys, own_values, ctx.sums, ctx.spans, own = inputs
        output, lse = _Call(query, Context(keys, values), ctx.spans, own).forward()
        ctx.save_for_backward(query, keys, values, own_keys, own_values, output, lse)
        ctx.blocks = own.block, own.causal
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, own_keys, own_values, output, lse = ctx.saved_tensors
        call = _Call(query, Context(keys, values), ctx.spans, OwnKeys(own_keys, own_values, *ctx.blocks))
        return *call.backward(output, lse, grad.contiguous(), ctx.sums), None, None, None
