import pytest
import torch
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import rotate_half

from megatron_ext.kernels import fused_elementwise
from megatron_ext.kernels.fused_elementwise import add_rms_norm, rms_norm, rotate, swiglu
from tests.support.kernels import assert_same_function
from tests.support.reference import rms

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr(fused_elementwise, "rows_per_program", lambda _, on_gpu: on_gpu)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "offset"), [((9, 1100), 0.0), ((2, 35, 24), 1.0), ((1, 7), 0.0)])
def test_norms(shape, offset, dtype, device):
    states, residual, weight = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype), torch.randn(shape[-1])
    assert_same_function(
        lambda x, w: rms_norm(x, w, 0.1, offset), lambda x, w: rms(x, w + offset, 0.1), [states, weight], device
    )
    for used in (slice(2), 0, 1):  # Of the two outputs.
        assert_same_function(
            lambda x, r, w, used=used: add_rms_norm(x, r, w, 0.1, offset)[used],
            lambda x, r, w, used=used: (rms(x + r, w + offset, 0.1), x + r)[used],
            [states, residual, weight],
            device,
        )


def test_a_norm_of_large_fp16_states_does_not_overflow(device):
    inputs = [(torch.randn(3, 64) * 1000).half(), torch.full((64,), 1000.0)]
    assert_same_function(lambda x, w: rms_norm(x, w, 1e-5), lambda x, w: rms(x, w, 1e-5), inputs, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "pairs"), [(8, 4), (80, 40), (96, 12), (256, 128)])
def test_rotation_of_some_heads_of_a_projection(dim, pairs, dtype, device):
    angles = (torch.rand(11, pairs) * 6).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def slow(states):
        turned, rest = states[:, 1:4].split([2 * pairs, dim - 2 * pairs], 2)
        return torch.cat([turned * cos[:, None] + rotate_half(turned) * sin[:, None], rest], 2)

    def fast(states):
        return rotate(states[:, 1:4], cos.to(device)[:, :pairs], sin.to(device)[:, :pairs])

    assert_same_function(fast, slow, [torch.randn(11, 5, dim).to(dtype)], device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 2 * 1100), (2, 40, 2 * 24)])
def test_swiglu_of_two_halves(shape, dtype, device):
    def slow(joined):
        gate, up = joined.chunk(2, -1)
        return F.silu(gate) * up

    assert_same_function(lambda joined: swiglu(*joined.chunk(2, -1)), slow, [3 * torch.randn(shape).to(dtype)], device)
