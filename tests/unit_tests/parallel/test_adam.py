import pytest
import torch

from megatron_ext.parallel.adam import PrecisionAwareAdam


@pytest.mark.parametrize(("moments", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)])
def test_it_is_adamw_on_an_fp32_master_with_transformer_engines_contract(moments, tolerance):
    low = torch.randn(50).bfloat16()
    full = low.float()
    settings = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1}
    flags = {"master_weights": True, "use_decoupled_grad": True, "exp_avg_dtype": moments, "exp_avg_sq_dtype": moments}
    ours = PrecisionAwareAdam([{"params": [low]}, {"params": []}], **settings, **flags)
    reference = torch.optim.AdamW([full], **settings)
    for _ in range(5):
        low.decoupled_grad = full.grad = torch.randn(50)
        ours.step()
        reference.step()
    state = ours.state[low]
    torch.testing.assert_close(state["master_param"], full, rtol=0, atol=tolerance)
    assert torch.equal(low, state["master_param"].bfloat16())
    assert (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (moments, moments)
    assert [group["step"] for group in ours.param_groups] == [5, 5]
    ours.zero_grad()
    assert low.decoupled_grad is None
