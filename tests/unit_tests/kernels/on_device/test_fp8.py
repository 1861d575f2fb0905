"""The FP8 kernel against torch's own rounding."""

import pytest
import torch

from megatron_ext.kernels.fp8 import has_fp8, quantise_fused, quantise_in_torch


@pytest.mark.parametrize("is_gated", [False, True])
def test_the_kernel_quantises_as_torch_does(device, is_gated):
    if device.type == "cuda" and not has_fp8(device):
        pytest.skip("This GPU has no FP8.")
    gate, rows = (torch.randn(5, 2 * 48) * torch.tensor([1e-3, 1, 0, 20, 3])[:, None]).bfloat16().to(device).chunk(2, 1)
    found, expected = (quantise(rows, gate if is_gated else None) for quantise in (quantise_fused, quantise_in_torch))
    torch.testing.assert_close(found.scales, expected.scales, rtol=1e-5, atol=0)
    # A value on the border between two of FP8's may round to either.
    assert (found.values.float() != expected.values.float()).float().mean() < 0.03
    torch.testing.assert_close(found.values.float(), expected.values.float(), rtol=0.13, atol=2**-9)
