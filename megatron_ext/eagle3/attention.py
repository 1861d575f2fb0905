"""One softmax over a conversation's depth-0 keys and a chain's own, with no score matrix.

A fused kernel handles the depth-0 keys and returns its log-sum-exp, through which the few own keys are merged in.
Given the merged output and log-sum-exp, the kernel's backward pass is then exact for its share of the softmax.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.eagle3.plan import Segment

_aten = torch.ops.aten


class Context:
    """The depth-0 keys and values, [tokens, kv_heads, head_dim], and the gradients that all chains add to them."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys.detach(), values.detach()
        wide = torch.promote_types(keys.dtype, torch.float32)
        self.key_grad, self.value_grad = torch.zeros_like(keys, dtype=wide), torch.zeros_like(values, dtype=wide)


@dataclass(frozen=True)
class Block:
    """A segment's rows, its keys, and the additive mask between them."""

    rows: slice
    keys: slice
    bias: Tensor


def blocks_for(segments: Sequence[Segment], anchors: Tensor, dtype: torch.dtype) -> Iterator[Block]:
    first = 0
    for segment in segments:
        rows, span = slice(first, first + segment.rows), segment.stop - segment.start
        first += segment.rows
        # CUDA's kernel wants the mask's rows aligned in memory.
        places = torch.arange(segment.start, segment.start + span + -span % 16, device=anchors.device)
        hidden = places > anchors[rows, None]
        bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        yield Block(rows, slice(segment.start, segment.stop), bias[:, :span])


def attend(query: Tensor, context: Context, blocks: Sequence[Block], own: Sequence[Tensor]) -> Tensor:
    """[rows, heads, head_dim] -> the same. `own` is key, value, key, value, ..., each [rows, kv_heads, head_dim]."""
    grouped = query.unflatten(1, (context.keys.shape[1], -1))
    return _Attend.apply(grouped, context, blocks, *own).flatten(1, 2)


class _Attend(torch.autograd.Function):
    """Queries and outputs are [rows, kv_heads, group, head_dim]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, context: Context, blocks: Sequence[Block], *own: Tensor) -> Tensor:
        parts = [_kernel_forward(*_operands(query, context, block)) for block in blocks]
        output, lse = (torch.cat([part[index].movedim(2, 0) for part in parts]) for index in (0, 1))
        shares = None
        if own:
            scores = (query @ torch.stack(own[::2], 2).mT).to(lse.dtype) * query.shape[-1] ** -0.5
            scores = torch.cat([lse[None], scores.movedim(-1, 0)])
            lse = scores.logsumexp(0)
            shares = (scores - lse).exp().to(query.dtype).movedim(0, -1)
            output = torch.addcmul(shares[..., 1:] @ torch.stack(own[1::2], 2), output, shares[..., :1])
        ctx.save_for_backward(query, output, lse, shares, *own)
        ctx.context, ctx.blocks = context, blocks
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, output, lse, shares, *own = ctx.saved_tensors
        context, query_grads = ctx.context, []
        for block in ctx.blocks:
            results = (tensor[block.rows].movedim(0, 2) for tensor in (grad, output, lse))
            query_grad, key_grad, value_grad = _kernel_backward(*_operands(query, context, block), *results)
            query_grads.append(query_grad.movedim(2, 0))
            context.key_grad[block.keys] += key_grad.sum(1, dtype=lse.dtype).transpose(0, 1)
            context.value_grad[block.keys] += value_grad.sum(1, dtype=lse.dtype).transpose(0, 1)
        query_grad = torch.cat(query_grads)
        if not own:
            return query_grad, None, None
        shares = shares[..., 1:]
        expected = (grad * output).sum(-1, keepdim=True, dtype=lse.dtype)
        score_grad = shares * (grad @ torch.stack(own[1::2], 2).mT - expected) * query.shape[-1] ** -0.5
        score_grad = score_grad.to(query.dtype)
        query_grad += score_grad @ torch.stack(own[::2], 2)
        pairs = zip((score_grad.mT @ query).unbind(2), (shares.mT @ grad).unbind(2), strict=True)
        return query_grad, None, None, *(tensor for pair in pairs for tensor in pair)


def _operands(query: Tensor, context: Context, block: Block) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Key-value heads stand as the kernel's batch and their groups as its heads, so that no key is copied."""
    query = query[block.rows].movedim(0, 2)
    keys, values, bias = (
        tensor.expand(*query.shape[:2], -1, -1)
        for tensor in (
            context.keys[block.keys].transpose(0, 1)[:, None],
            context.values[block.keys].transpose(0, 1)[:, None],
            block.bias,
        )
    )
    return query, keys, values, bias


def _kernel_forward(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if query.device.type == "cpu":
        return _aten._scaled_dot_product_flash_attention_for_cpu(query, keys, values, attn_mask=bias[0, 0])
    output, lse, _, _ = _aten._scaled_dot_product_efficient_attention(query, keys, values, bias, True)
    return output, lse[..., : query.shape[2]]


def _kernel_backward(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, grad: Tensor, output: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    if query.device.type == "cpu":
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, query, keys, values, output, lse, 0.0, False, attn_mask=bias[0, 0])
    # This kernel wants both laid out as its forward pass would have left them.
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    lse = F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf).contiguous()
    unused = torch.empty((), dtype=torch.long)  # The dropout's seed and offset.
    return _aten._scaled_dot_product_efficient_attention_backward(
        grad, query, keys, values, bias, output, lse, unused, unused, 0.0, [True, True, True, False]
    )[:3]
