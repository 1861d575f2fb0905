"""Matrices in FP8, with a scale for each block. A block may be a row."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

FP8 = torch.float8_e4m3fn
SCALE_NAMES = ("_scale_inv", "_scale")
"""The suffixes that name a weight's scales. Both kinds multiply the weight, despite the `_inv`."""


def block_of(shape: Sequence[int], scales: Sequence[int], declared: Sequence[int] | None) -> list[int] | None:
    """Returns the shape of the block that shares a scale: the config's block, or a row, or None if neither fits."""
    rows, columns = shape
    for block in filter(None, [declared, [1, columns]]):
        counts = [math.ceil(rows / block[0]), math.ceil(columns / block[1])]
        if list(scales) == counts:
            return list(block)
    return None


def dequantise(weight: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """Converts an FP8 matrix to fp32."""
    return weight.float() * _spread(scales.float(), block, weight.shape)


def quantise(weight: Tensor, block: Sequence[int], in_powers_of_two: bool) -> tuple[Tensor, Tensor]:
    """Returns the matrix in FP8, and its scales in fp32."""
    largest = F.max_pool2d(weight.float().abs()[None], tuple(block), ceil_mode=True)[0]
    scales = largest.clamp(min=1e-12) / torch.finfo(FP8).max
    if in_powers_of_two:
        scales = scales.log2().ceil().exp2()
    return (weight / _spread(scales, block, weight.shape)).to(FP8), scales


def _spread(scales: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
