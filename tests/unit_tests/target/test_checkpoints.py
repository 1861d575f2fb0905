"""Checkpoints that hold more than the plain model's weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from megatron_ext.errors import UserError
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.embedding_and_head import load_embedding_and_head
from megatron_ext.target.files import TargetFiles
from tests.support.drafts import relative_error
from tests.support.ranks import on_ranks
from tests.support.runs import train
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


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors", "modelopt"])
def test_a_quantised_checkpoint_gives_its_embedding_and_head_with_no_quantiser(base, method):
    weights, config = weights_in(base), json.loads((base / "config.json").read_text())
    packed = {name.replace("proj.weight", "proj.qweight"): weight for name, weight in weights.items()}
    save_file(packed, base / "model.safetensors")
    (base / "config.json").write_text(
        json.dumps({**config, "quantization_config": {"quant_method": method, "bits": 4}})
    )
    frozen = load_embedding_and_head(TargetFiles(TargetConfig(str(base))), torch.device("cpu"))
    assert torch.equal(frozen.head.weight, weights["lm_head.weight"])
    assert torch.equal(frozen.final_norm.weight, weights["model.norm.weight"])
    with pytest.raises(UserError, match=r"engine\.python"):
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


def save_adapter(base, extra=(), **changes):
    """Rank 4, on each q_proj and down_proj, in the files that PEFT writes."""
    (folder := base.parent / "adapter").mkdir(exist_ok=True)
    matrices, generator = {name: torch.ones(4, 32) for name in extra}, torch.Generator().manual_seed(0)
    for name, weight in weights_in(base).items():
        if name.endswith(("q_proj.weight", "down_proj.weight")):
            for half, shape in (("A", (4, weight.shape[1])), ("B", (len(weight), 4))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{half}.weight"
                matrices[key] = 0.1 * torch.randn(shape, generator=generator)
    save_file(matrices, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 6, **changes}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(("changes", "scale"), [({}, 1.5), ({"use_rslora": True}, 3.0)])
def test_an_adapter_gives_the_states_of_its_base_with_lora_beside_each_layer(base, changes, scale):
    adapter, before = save_adapter(base, **changes), final_states(base)
    model, matrices = AutoModelForCausalLM.from_pretrained(base), load_file(adapter / "adapter_model.safetensors")
    for name, module in model.named_modules():
        down, up = (matrices.get(f"base_model.model.{name}.lora_{half}.weight") for half in "AB")
        if down is not None:
            module.register_forward_hook(lambda _, args, out, a=down, b=up: out + scale * args[0] @ a.T @ b.T)
    with torch.no_grad():
        expected = model.model(TOKENS[None]).last_hidden_state[0]
    assert relative_error(final_states(adapter), expected) < 1e-5 < 0.1 < relative_error(before, expected)
    assert torch.equal(final_states(base), before)


def sharded_error(_, folder):
    return relative_error(final_states(folder, shards=2), final_states(folder))


def test_an_adapter_on_a_sharded_base(base):
    assert max(on_ranks(2, sharded_error, save_adapter(base))) < 1e-5


def test_an_adapter_shares_no_cached_features_with_its_base_or_another(base, tmp_path):
    def fingerprint(folder):
        return TargetFiles(TargetConfig(str(folder))).fingerprint(tmp_path / "memo")

    assert (
        len({fingerprint(base), fingerprint(save_adapter(base)), fingerprint(save_adapter(base, lora_alpha=12))}) == 3
    )


def test_an_adapter_trains(plain_run, tmp_path):
    adapter = save_adapter(save_target(tmp_path / "base"))
    assert train(*plain_run, f"target.name={adapter}", "train.max_steps=1").draft.is_dir()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3 adapter"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"extra": ["base_model.model.lm_head.lora_A.weight"]}, "lm_head.lora_A"),
        ({"extra": ["base_model.model.model.embed_tokens.weight"]}, "embed_tokens"),
        ({"extra": ["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"]}, "don't fit"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
    ],
)
def test_an_adapter_that_is_more_than_plain_lora_is_refused_by_name(base, changes, cause):
    with pytest.raises(UserError, match=cause):
        final_states(save_adapter(base, **changes))
