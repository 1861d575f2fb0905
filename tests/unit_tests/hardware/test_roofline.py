"""A pass's estimated time, against timings on an H100 80GB HBM3 at commit 542079b."""

import random

import numpy as np
import pytest
import torch

from megatron_ext.hardware.config import PlanConfig
from megatron_ext.hardware.rates import Rates, planned_rates
from megatron_ext.hardware.roofline import Attention, ModelShape, pass_seconds
from megatron_ext.target.shape import quantised_bytes, shape_of
from tests.support.large_models import files_of

H100 = Rates.of(PlanConfig(gpu="h100").named_card())
GRAPH_MS = {(16, 256): 8.2, (64, 256): 9.1, (64, 1024): 11.5, (64, 3072): 18.7, (256, 1024): 22.6}
"""A decoding step of Qwen3-8B in a CUDA graph, by rows and context."""
HELD_OUT = (256, 1024)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return shape_of(files_of("qwen3-8b", tmp_path_factory.mktemp("qwen")), "cuda")


@pytest.mark.parametrize(("rows", "context"), GRAPH_MS)
def test_a_decoding_step_is_as_long_as_on_an_h100(qwen, rows, context):
    assert 1e3 * pass_seconds(qwen, H100, rows, 1, context) == pytest.approx(GRAPH_MS[rows, context], rel=0.05)


def test_the_bandwidth_and_the_layers_time_are_a_fit_without_the_held_out_row(qwen):
    fitted = [row for row in GRAPH_MS if row != HELD_OUT]
    read = [qwen.all_weight_bytes + rows * qwen.cached_bytes(context) for rows, context in fitted]
    s_per_byte, fixed_s = np.polyfit(read, [GRAPH_MS[row] / 1e3 for row in fitted], 1)
    assert (H100.bytes_per_s, H100.layer_s) == pytest.approx((1 / s_per_byte, fixed_s / qwen.layers), rel=0.01)


def test_reading_is_as_long_as_on_an_h100(qwen, tmp_path):
    in_fp8 = shape_of(files_of("qwen3-8b", tmp_path, quantization_config={"quant_method": "fp8"}), "cuda")
    found = [1e3 * pass_seconds(shape, H100, 8, 1024, 0, scored=0) for shape in (qwen, in_fp8)]
    assert found == pytest.approx([193, 119], rel=0.05)


def test_a_mixture_has_the_sizes_in_its_name(tmp_path):
    shape = shape_of(files_of("qwen3-30b-a3b", tmp_path), "cuda")
    with_both_ends = [count + 2 * shape.head for count in (shape.dense + shape.experts, shape.active)]
    assert with_both_ends == pytest.approx([30.5e9, 3.35e9], rel=0.01)
    assert shape.cached_bytes(1) == 48 * 2 * 4 * 128 * 2


@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_a_mixture_reads_the_experts_that_random_routing_touches(tokens):
    draw = random.Random(0)
    touched = [len({e for _ in range(tokens) for e in draw.sample(range(128), 8)}) for _ in range(200)]
    shape = ModelShape(layers=1, dense=0, head=0, attention=(), experts=128, chosen_fraction=8 / 128)
    assert pass_seconds(shape, Rates("", 2, 1e9, 1e9, 0), 1, tokens, 0) == pytest.approx(np.mean(touched), rel=0.02)


def test_a_window_bounds_the_keys_that_are_read():
    shape = ModelShape(layers=2, dense=0, head=0, attention=(Attention(1, 10), Attention(1, 10, window=128)))
    assert [shape.cached_bytes(context) for context in (100, 1000)] == [2000, 11_280]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (None, None),
        ({"quant_method": "awq", "bits": 4}, 0.5),
        ({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 8}}}}, 1),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 0.5),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 0.5),
    ],
)
def test_a_quantised_checkpoint_has_smaller_weights(stated, expected):
    assert quantised_bytes(type("Config", (), {"quantization_config": stated})) == expected


def test_a_cpu_is_measured_unless_a_gpu_is_named():
    cpu = torch.device("cpu")
    assert planned_rates(PlanConfig(gpu="h100"), cpu, torch.float32) == H100
    measured = planned_rates(PlanConfig(), cpu, torch.float32)
    assert measured.name == "cpu" and 0 < measured.bytes_per_s < H100.bytes_per_s and 0 < measured.flops < H100.flops
