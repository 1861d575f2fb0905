"""The rule that sizes a new draft by its served speed."""

from dataclasses import replace

import pytest

from megatron_ext.drafting.served_shape import draft_shape_of
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.hardware.config import PlanConfig
from megatron_ext.hardware.rates import Rates
from megatron_ext.hardware.roofline import Attention, ModelShape
from megatron_ext.hardware.rounds import Load, Server
from megatron_ext.settings.shape import Shape, fastest_shape

ROPE = {"rope_type": "default", "rope_theta": 1e4}
SIZES = {"135M": (30, 576, 9, 3, 64, 1536, 49_152), "8B": (32, 4096, 32, 8, 128, 14_336, 128_256)}


def chosen(size, tokens, **given):
    """Returns the shape that the rule gives, the real draft's spec, and the weights that the target reads."""
    layers, width, heads, kv_heads, head_dim, mlp, vocabulary = SIZES[size]
    dense = layers * width * (2 * (heads + kv_heads) * head_dim + 3 * mlp)
    target = ModelShape(layers, dense, vocabulary * width, (Attention(heads * head_dim, 4 * kv_heads * head_dim),))
    spec = Eagle3Spec(width, mlp, heads, kv_heads, head_dim, 1e-5, ROPE, 2048, vocabulary, vocabulary, [1, 2, 3, 4, 5])
    server = Server(target, Rates.of(PlanConfig(gpu="h100").named_card()), Load(8, 300, 400))
    shape = fastest_shape(server, spec, mlp, tokens, given)
    return shape, replace(spec, **vars(shape)), dense + vocabulary * width


@pytest.mark.parametrize("layers", [1, 2])
def test_the_rule_counts_the_real_drafts_weights(layers):
    shape, spec, _ = chosen("8B", 1e8, layers=layers)
    counted, real = shape.served(spec), draft_shape_of(Eagle3Draft, spec, 2)
    assert (counted.fc, counted.body.head, counted.body.attention) == (real.fc, real.body.head, real.body.attention)
    assert counted.body.dense == pytest.approx(real.body.dense, rel=1e-3)  # The rule leaves out the norms.


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("tokens", [1e5, 5e6, 1e9])
def test_a_draft_has_a_small_share_of_the_targets_weights(size, tokens):
    _, spec, read = chosen(size, tokens)
    real = draft_shape_of(Eagle3Draft, spec, 2)
    assert 0.03 < (real.body.dense + real.body.head + real.fc) / read <= 0.0651


def test_more_data_widens_the_mlp():
    assert chosen("8B", 1e5)[0].intermediate_size < chosen("8B", 1e9)[0].intermediate_size


def test_the_users_size_is_kept_and_the_rest_make_room_for_it():
    assert chosen("135M", 5e6, vocab_size=49_152)[0] == Shape(49_152, 576, 1)
    assert chosen("135M", 5e6, vocab_size=2048)[0] == Shape(2048, 1536, 1)
