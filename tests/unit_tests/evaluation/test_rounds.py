"""The model of a round, held against sums worked out by hand and against what engines are known to do."""

from dataclasses import replace

import pytest

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.served_shape import draft_shape_of
from megatron_ext.hardware.config import PlanConfig
from megatron_ext.hardware.rates import Rates
from megatron_ext.hardware.roofline import ModelShape
from megatron_ext.hardware.rounds import DraftShape, Load, Server
from megatron_ext.methods import METHODS
from megatron_ext.target.shape import shape_of
from tests.support.large_models import files_of
from tests.support.targets import byte_tokenizer

H100 = Rates.of(PlanConfig(gpu="h100").named_card())
TARGET = ModelShape(layers=1, dense=900, head=100, attention=(), weight_bytes=1, head_bytes=1)
CHAIN = DraftShape(replace(TARGET, dense=30, head=20), fc=7)
BLOCK = replace(CHAIN, is_block=True, per_token=5)
BYTE_A_SECOND, FLOP_A_SECOND = Rates("", 1, 1e30, 1e30, 0), Rates("", 1e30, 1, 1, 0)


def shapes(name, method, folder, **keys):
    files, method = files_of(name, folder), METHODS[method]()
    spec = method.new_spec(files, DraftConfig(**keys))
    return shape_of(files, "cuda"), draft_shape_of(method.draft_type, spec, 2)


@pytest.mark.parametrize(
    ("draft", "read", "flops"),
    [
        (None, 1000, 2 * 4 * 1000),
        (CHAIN, 1000 + 7 + 3 * 50, 2 * (4 * (1000 + 7 + 30) + 20 + 2 * 50)),
        (BLOCK, 1000 + 7 + 50 + 2 * 5, 2 * (4 * (1000 + 7 + 30) + 3 * 20 + 2 * 5)),
    ],
)
def test_a_round_of_three_runs_fc_once(draft, read, flops):
    load = Load(requests=8, prompt=10, answer=10)
    assert Server(TARGET, BYTE_A_SECOND, load).round_seconds(draft, 3) == pytest.approx(read)
    assert Server(TARGET, FLOP_A_SECOND, load).round_seconds(draft, 3) == pytest.approx(8 * flops)


def test_reading_the_prompts_dilutes_the_gain():
    def speed_up(answer):
        return Server(TARGET, BYTE_A_SECOND, Load(1, 10, answer)).speed_up(None, 3, 2.0)

    assert (speed_up(1), speed_up(3), speed_up(10**9)) == pytest.approx((1, 3 / 2, 2))


def test_a_drafts_shape_counts_its_weights(tmp_path):
    _, draft = shapes("qwen3-8b", "eagle3", tmp_path, vocab_size=32000, taps=[2, 18, 33])
    attention, mlp = 2 * 4096 * (4096 + 2 * 1024) + 4096**2, 3 * 4096 * 12288
    assert (draft.fc, draft.body.head, draft.is_block) == (3 * 4096**2, 32000 * 4096, False)
    assert draft.body.dense == pytest.approx(attention + mlp, rel=1e-3)
    byte_tokenizer().save_pretrained(tmp_path)
    _, block = shapes("qwen3-8b", "dspark", tmp_path, vocab_size=None)
    assert (block.is_block, block.per_token) == (True, 151936 * DraftConfig().block.markov_rank)


def test_a_dense_target_gains_less_under_load_and_experts_gain_least_when_idle(tmp_path):
    def gains(name):
        target, draft = shapes(name, "eagle3", tmp_path / name, vocab_size=32000)
        return [Server(target, H100, Load(count, 200, 500)).speed_up(draft, 3, 2.5) for count in (1, 32, 512)]

    alone, busy, full = gains("qwen3-8b")
    assert 2.5 > alone > busy > 1.5 > full
    alone_with_experts, busy_with_experts, _ = gains("qwen3-30b-a3b")
    assert alone_with_experts < min(alone, busy_with_experts)  # Each verified token reads other experts.
