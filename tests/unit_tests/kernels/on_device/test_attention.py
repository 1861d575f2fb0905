import numpy as np
import pytest
import torch

from megatron_ext.kernels import fused_attention
from megatron_ext.kernels.fused_attention import HEAD_DIMS, Tile, attend, attend_forward
from megatron_ext.kernels.spans import Context, Spans
from tests.support.kernels import (
    assert_attends_densely,
    assert_close,
    assert_same_function,
    dense_attention,
    random_attention_case,
    random_spans,
    visible_keys,
)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that short cases have several tiles, both wholly seen and partly."""
    monkeypatch.setattr(fused_attention, "_INTERPRETER", (Tile(32, 16, 1, 1), Tile(32, 16, 1, 1), Tile(16, 32, 1, 1)))


@pytest.mark.parametrize("seed", range(8))
def test_ragged_spans_and_own_keys_match_dense_attention(seed, device, small_tiles):
    assert_attends_densely(attend, device, **random_attention_case(seed))


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_every_head_size(dim, device, small_tiles):
    dtype = [torch.float32, torch.float16, torch.bfloat16][dim // 8 % 3] if device.type == "cpu" else torch.bfloat16
    assert_attends_densely(attend, device, [5, 9], 6, heads=(2, 1), dim=dim, dtype=dtype, sets=1)


@pytest.mark.parametrize("edge", [-1, 0, 1])
def test_a_span_that_ends_beside_the_edge_of_a_tile(edge, device, monkeypatch):
    """A tile is left unmasked only if every row sees all of it, and one key or row decides that here."""
    monkeypatch.setattr(fused_attention, "_INTERPRETER", (Tile(16, 16, 1, 1),) * 3)
    first, last = np.repeat([0, 16 + edge], [16 + edge, 16 - edge]), np.repeat([31 + edge, 47], [1, 31])
    first[1:] = np.maximum(first[1:], 1)
    inputs = [torch.randn(count, 1, 8) for count in (32, 48, 48)]
    assert_same_function(
        lambda query, *context: attend(query, Context(*context), Spans.of(first, last, device)),
        lambda *tensors: dense_attention(*tensors, visible_keys(first, last, 48))[0],
        inputs,
        device,
    )


def test_windows_that_start_later_for_each_slot_of_a_block(device, small_tiles):
    last = np.arange(20, 70, 2).repeat(7)
    first, inputs = last - 20 + np.tile(np.arange(7), 25), [torch.randn(count, 1, 8) for count in (175, 70, 70)]
    assert_same_function(
        lambda query, *context: attend(query, Context(*context), Spans.of(first, last, device)),
        lambda *tensors: dense_attention(*tensors, visible_keys(first, last, 70))[0],
        inputs,
        device,
    )


def test_key_gradients_of_several_passes_add_up_in_fp32(device, small_tiles):
    keys, values = torch.randn(2, 90, 2, 16).half()
    wide = keys.double().requires_grad_(), values.double().requires_grad_()
    context = Context.accumulating(keys.to(device), values.to(device))
    for lengths in ([20, 30], [20, 30, 40]):
        first, last = random_spans(lengths, 9, window=12)
        query = torch.randn(9, 4, 16).half()
        dense_attention(query.double(), *wide, visible_keys(first, last, 90))[0].sum().backward()
        attend(query.to(device).requires_grad_(), context, Spans.of(first, last, device)).sum().backward()
    for found, leaf in zip(context.grads, wide, strict=True):
        assert found.dtype == torch.float32
        assert_close(found, leaf.grad, torch.float16)


@pytest.mark.parametrize(("window", "scale", "soft_cap"), [(None, None, None), (7, 0.9, 2.0), (None, 30.0, None)])
def test_packed_causal_attention_on_slices_of_one_projection(window, scale, soft_cap, device, small_tiles):
    lengths, joined = [19, 1, 26], torch.randn(46, 4, 16)
    visible = torch.block_diag(*(torch.ones(n, n).tril().triu(1 - (window or n)) for n in lengths)).bool()
    query, *context = joined.to(device).split([2, 1, 1], 1)
    found = attend_forward(query, Context(*context), Spans.causal(lengths, device, window), scale, soft_cap)
    expected = dense_attention(*joined.double().split([2, 1, 1], 1), visible, scale, soft_cap)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, torch.float32)
