"""Attention on the torch path: one softmax over a row's span of the context and its own keys, with no score matrix.

torch's fused kernel handles the context, a segment at a time, and returns its log-sum-exp, through which the few own
keys are merged in. Given the merged output and log-sum-exp, the kernel's backward pass is then exact for its share.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.kernels.spans import Context, OwnKeys, Spans

_aten = torch.ops.aten


def attend(query: Tensor, context: Context, spans: Spans, own: OwnKeys | None = None) -> Tensor:
    """See `Kernels.attend`."""
    grouped = query.unflatten(1, (context.keys.shape[1], -1))
    own_tensors = (own.keys, own.values) if own else (None, None)
    return _Attend.apply(grouped, context.keys, context.values, *own_tensors, context.grads, spans, own).flatten(1, 2)


class _Attend(torch.autograd.Function):
    """Queries and outputs are [rows, kv_heads, group, head_dim]."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, keys, values, own_keys, own_values, ctx.sums, ctx.spans, own = inputs
        parts = [_kernel_forward(*operands) for _, _, operands in _segments(query, keys, values, ctx.spans)]
        output, lse = (torch.cat([part[index].movedim(2, 0) for part in parts]) for index in (0, 1))
        probabilities = None
        if own:
            ctx.block = own.block
            output, lse, probabilities = _merge_own(query, output, lse, own)
        ctx.save_for_backward(query, keys, values, own_keys, own_values, output, lse, probabilities)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, own_keys, own_values, output, lse, probabilities = ctx.saved_tensors
        sums, query_grads = ctx.sums or Context.accumulating(keys, values).grads, []
        assert sums is not None
        for rows, seen, operands in _segments(query, keys, values, ctx.spans):
            results = (tensor[rows].movedim(0, 2) for tensor in (grad, output, lse))
            query_grad, *context_grads = _kernel_backward(*operands, *results)
            query_grads.append(query_grad.movedim(2, 0))
            for total, part in zip(sums, context_grads, strict=True):
                total[seen].add_(part.sum(1, dtype=lse.dtype).transpose(0, 1))
        query_grad, own_grads = torch.cat(query_grads), [None, None]
        if probabilities is not None:
            own = OwnKeys(own_keys, own_values, ctx.block)
            from_own, *own_grads = _own_backward(query, output, grad, probabilities, own)
            query_grad += from_own
        return query_grad, *((None, None) if ctx.sums else sums), *own_grads, None, None, None


def _merge_own(query: Tensor, output: Tensor, lse: Tensor, own: OwnKeys) -> tuple[Tensor, Tensor, Tensor]:
    """Merges the own keys in. Returns the new output and log-sum-exp, and those keys' probabilities by block."""
    (sets, _, _, dim), block, group = own.keys.shape, own.block, query.shape[2]
    query, output, lse = (_queries_by_block(tensor, block) for tensor in (query, output, lse))
    scores = (query @ _keys_by_block(own.keys, block).mT).to(lse.dtype) * dim**-0.5
    if own.causal:
        later = torch.ones(block, block, dtype=torch.bool, device=query.device).triu(1)
        scores.masked_fill_(later.repeat_interleave(group, 0).repeat(1, sets), -torch.inf)
    scores = torch.cat([lse[None], scores.movedim(-1, 0)])
    lse = scores.logsumexp(0)
    probabilities = (scores - lse).exp().to(query.dtype).movedim(0, -1)
    output = torch.addcmul(probabilities[..., 1:] @ _keys_by_block(own.values, block), output, probabilities[..., :1])
    return _queries_by_row(output, block), _queries_by_row(lse, block), probabilities[..., 1:]


def _own_backward(query: Tensor, output: Tensor, grad: Tensor, probabilities: Tensor, own: OwnKeys) -> list[Any]:
    """Returns the own keys' part of the query gradient, and the gradients of those keys and their values."""
    query, output, grad = (_queries_by_block(tensor, own.block) for tensor in (query, output, grad))
    expected = (grad * output).sum(-1, keepdim=True, dtype=torch.promote_types(grad.dtype, torch.float32))
    score_grad = probabilities * (grad @ _keys_by_block(own.values, own.block).mT - expected) * query.shape[-1] ** -0.5
    score_grad = score_grad.to(query.dtype)
    query_grad = _queries_by_row(score_grad @ _keys_by_block(own.keys, own.block), own.block)
    return [query_grad, *(_keys_by_row(part, own.block) for part in (score_grad.mT @ query, probabilities.mT @ grad))]


def _queries_by_block(tensor: Tensor, block: int) -> Tensor:
    """Reshapes [rows, kv_heads, group, ...] to [blocks, kv_heads, block x group, ...]."""
    return tensor.unflatten(0, (-1, block)).transpose(1, 2).flatten(2, 3)


def _queries_by_row(tensor: Tensor, block: int) -> Tensor:
    return tensor.unflatten(2, (block, -1)).transpose(1, 2).flatten(0, 1)


def _keys_by_block(tensor: Tensor, block: int) -> Tensor:
    """Reshapes [sets, rows, kv_heads, head_dim] to [blocks, kv_heads, sets x block, head_dim]."""
    return tensor.unflatten(1, (-1, block)).permute(1, 3, 0, 2, 4).flatten(2, 3)


def _keys_by_row(tensor: Tensor, block: int) -> Tensor:
    return tensor.unflatten(2, (-1, block)).permute(2, 0, 3, 1, 4).flatten(1, 2)


def _segments(query: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Iterator[tuple[slice, slice, list[Tensor]]]:
    """Yields each segment's rows, its key range, and the kernel's query, keys, values and additive mask.

    Key-value heads act as the kernel's batch, and their groups as its heads, so that no key is copied.
    """
    name, row = ("masks", query.dtype), 0
    if name not in spans.derived:
        spans.derived[name] = list(_masks(spans, query.dtype))
    for segment, mask in zip(spans.segments, spans.derived[name], strict=True):
        rows, seen = slice(row, row + segment.rows), slice(segment.start, segment.stop)
        row += segment.rows
        shared = (keys[seen].transpose(0, 1)[:, None], values[seen].transpose(0, 1)[:, None], mask)
        yield rows, seen, [query[rows].movedim(0, 2), *(part.expand(*query.shape[1:3], -1, -1) for part in shared)]


def _masks(spans: Spans, dtype: torch.dtype) -> Iterator[Tensor]:
    rows = [segment.rows for segment in spans.segments]
    for segment, first, last in zip(spans.segments, spans.first.split(rows), spans.last.split(rows), strict=True):
        count = segment.stop - segment.start
        # CUDA's kernel wants the mask's rows aligned in memory.
        places = torch.arange(segment.start, segment.stop + -count % 16, dtype=last.dtype, device=last.device)
        hidden = (places < first[:, None]) | (places > last[:, None])
        yield torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, :count]


def _kernel_forward(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if query.device.type == "cpu":
        return _aten._scaled_dot_product_flash_attention_for_cpu(query, keys, values, attn_mask=bias[0, 0])
    output, lse, _, _ = _aten._scaled_dot_product_efficient_attention(query, keys, values, bias, True)
    return output, lse[..., : query.shape[2]]


def _kernel_backward(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, grad: Tensor, output: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    if query.device.type == "cpu":
        # This kernel is slower in 16 bits, even on a CPU whose large products are quicker in them.
        *operands, mask = (tensor.to(lse.dtype) for tensor in (grad, query, keys, values, output, bias[0, 0]))
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        query_grad, *context_grads = backward(*operands, lse, 0.0, False, attn_mask=mask)
        return query_grad.to(query.dtype), *context_grads
    # This kernel wants both laid out as its forward pass would have left them.
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    lse = F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf).contiguous()
    unused = torch.empty((), dtype=torch.long)  # The dropout's seed and offset.
    return _aten._scaled_dot_product_efficient_attention_backward(
        grad, query, keys, values, bias, output, lse, unused, unused, 0.0, [True, True, True, False]
    )[:3]
