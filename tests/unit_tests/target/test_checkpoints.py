"""Checkpoints that hold more than the plain model's weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.errors import UserError
from tests.support.targets import load_target, save_target

TOKENS = torch.arange(20)


@pytest.fixture
def base(tmp_path):
    return save_target(tmp_path / "base", num_hidden_layers=2)


def weights_in(folder):
    return {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}


def final_states(folder, shards=1):
    return load_target(folder, [], shards).read(TOKENS, [len(TOKENS)]).final


def test_fp8_weights_whose_scales_would_be_ignored_are_refused(base):
    weights = weights_in(base)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[f"{name}_scale"] = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    save_file(weights, base / "model.safetensors")
    with pytest.raises(UserError, match=r"14 tensors that LlamaForCausalLM would ignore.*weight_scale.*unquantised"):
        final_states(base)


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_norm.weight", "lm_head.bias", "model.norm.bias"])
def test_a_part_that_the_model_has_no_place_for_is_refused(base, name):
    save_file({**weights_in(base), name: torch.ones(8)}, base / "model.safetensors")
    with pytest.raises(UserError, match=name):
        final_states(base)


def test_tensors_beside_the_model_do_no_harm(base):
    expected = final_states(base)
    beside = {
        name: torch.ones(8) for name in ("v_head.weight", "mtp.layers.0.fc.weight", "model.layers.2.eh_proj.weight")
    }
    save_file(weights_in(base) | beside, base / "model.safetensors")
    assert torch.equal(final_states(base), expected)
