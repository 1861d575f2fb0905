"""Reading a head from a model's files, and writing one."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.errors import UserError
from megatron_ext.methods import method_of_folder
from megatron_ext.mtp import export
from megatron_ext.mtp.fp8 import dequantise, quantise
from megatron_ext.mtp.published import draft_beside, head_folder, read_draft, read_spec, spec_beside
from megatron_ext.mtp.tensors import to_tensors
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.hub import Source
from tests.support.mtp import FAMILIES, add_tensors, edit_config, save_target_with_head, split_into_shards, store_in_fp8
from tests.support.targets import save_target

LAYER = "model.layers.2."
BY_ROW = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"strategy": "channel"}}}}


@pytest.fixture
def model(tmp_path):
    return save_target_with_head(tmp_path / "model", "deepseek_v3")


def beside(head, target):
    files = TargetFiles(TargetConfig(str(target)))
    return draft_beside(read_draft(head), spec_beside(read_spec(head, "head", 2), files), files)


@pytest.mark.parametrize(
    ("block", "form"), [((16, 16), {}), ((5, 7), {}), ((1, 999), {"scale_name": "weight_scale", **BY_ROW})]
)
def test_fp8_is_read_exactly_and_an_untuned_head_is_written_back_as_it_was(model, tmp_path, block, form):
    meant = store_in_fp8(model, block, **form)
    draft, stored = read_draft(model), load_file(model / "model.safetensors")
    plain = to_tensors(
        draft.from_weights(replace(draft.spec, fp8={}), draft.vocabulary, draft.state_dict()), torch.float32
    )
    assert plain.keys() == {name for name in meant if name.startswith(LAYER)}
    assert all(torch.equal(tensor, meant[name]) for name, tensor in plain.items())
    export.export_draft(draft, tmp_path / "draft", torch.float32)
    for name, tensor in load_file(tmp_path / "draft" / "model.safetensors").items():
        assert tensor.dtype == stored[name].dtype
        torch.testing.assert_close(tensor.float(), stored[name].float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("in_powers_of_two", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_quantising_moves_no_element_by_more_than_its_rounding(seed, in_powers_of_two):
    torch.manual_seed(seed)
    shape, block = torch.randint(1, 40, (2, 2)).tolist()
    weight = torch.randn(shape) * 10.0 ** torch.randint(-6, 4, ()) * (seed > 0)
    small, scales = quantise(weight, block, in_powers_of_two)
    assert ((dequantise(small, scales, block) - weight).abs() <= weight.abs() / 16 + scales.max() / 2**10).all()
    assert not in_powers_of_two or (scales.frexp().mantissa == 0.5).all()


def test_a_head_takes_the_targets_form_and_not_its_own(model, tmp_path):
    quantised = save_target_with_head(tmp_path / "quantised", "deepseek_v3")
    store_in_fp8(quantised, (8, 8))
    assert beside(model, quantised).spec.fp8 == read_draft(quantised).spec.fp8 != {}
    assert beside(quantised, model).spec.fp8 == {}

    headless = save_target(tmp_path / "headless", "deepseek_v3", **FAMILIES["deepseek_v3"])
    store_in_fp8(headless, (8, 8))
    assert beside(quantised, headless).spec.fp8 == read_draft(quantised).spec.fp8
    with pytest.raises(UserError, match="is quantised and has no head of its own"):
        beside(model, headless)


def test_the_config_of_a_plain_head_names_no_quantisation_and_no_code(model, tmp_path):
    edit_config(model, quantization_config={"quant_method": "gptq"}, auto_map={"AutoConfig": "a.B"}, _name_or_path="/x")
    export.export_draft(read_draft(model), tmp_path / "draft", torch.bfloat16)
    config = json.loads((tmp_path / "draft" / "config.json").read_text())
    assert not {"quantization_config", "auto_map", "_name_or_path"} & config.keys()
    assert method_of_folder(tmp_path / "draft").name == "mtp"


def test_copies_of_the_targets_matrices_are_left_behind(model, tmp_path):
    own = {name for name in load_file(model / "model.safetensors") if name.startswith(LAYER)}
    add_tensors(model, {f"{LAYER}{name}.weight": torch.zeros(288, 32) for name in ("embed_tokens", "shared_head.head")})
    folder = head_folder(Source("draft.path", str(model)), tmp_path / "cache", 2)
    assert load_file(folder / "model.safetensors").keys() == own
    assert head_folder(Source("draft.path", str(folder)), tmp_path / "other", 2) == folder


def test_a_changed_model_is_copied_again(model, tmp_path):
    source = Source("draft.path", str(model))
    head_folder(source, tmp_path / "cache", 2)
    add_tensors(model, {f"{LAYER}enorm.weight": torch.full((32,), 7.0)})
    assert read_draft(head_folder(source, tmp_path / "cache", 2)).pre_fc_norm_embedding.weight[0] == 7


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("self_attn.indexer.wk.weight", torch.ones(1), "has 1 tensors that a DeepSeek-V3 head.*indexer"),
        ("self_attn.o_proj.qweight", torch.ones(1), "If it is quantised otherwise"),
        ("enorm.weight", None, "lacks 1 tensors.*enorm"),
        ("enorm.weight", torch.ones(31), r"is \[31\], and should be \[32\]"),
        ("enorm.weight", torch.full((32,), torch.nan), "enorm.weight of .* is not finite"),
        ("mlp.gate.e_score_correction_bias", torch.ones(3), r"is \[3\], and should be \[8\]"),
        ("eh_proj.weight", torch.ones(32, 64).to(torch.float8_e4m3fn), "neither plain nor FP8 with a scale"),
        ("eh_proj.weight", torch.ones(32, 64, dtype=torch.int8), "is in torch.int8"),
    ],
)
def test_a_wrong_tensor_is_named(model, name, tensor, message):
    tensors = {key: one.clone() for key, one in load_file(model / "model.safetensors").items()} | {LAYER + name: tensor}
    save_file({key: one for key, one in tensors.items() if one is not None}, model / "model.safetensors")
    with pytest.raises(UserError, match=message):
        read_draft(model)


def test_a_cut_or_missing_shard_and_an_index_that_leaves_the_folder_are_named(model, tmp_path):
    shard, index = model / split_into_shards(model)[1], model / "model.safetensors.index.json"
    for damage in (lambda: shard.write_bytes(shard.read_bytes()[:-9]), shard.unlink):
        damage()
        with pytest.raises(UserError, match="damaged or missing"):
            head_folder(Source("draft.path", str(model)), tmp_path / "cache", 2)
    index.write_text(index.read_text().replace('"model-0', '"../model-0'))
    with pytest.raises(UserError, match="doesn't map tensors to safetensors files of its folder"):
        read_spec(model, "model", 2)
    assert not list((tmp_path / "cache").glob("*"))


@pytest.mark.parametrize(("family", "changes"), [("glm4_moe", {}), ("deepseek_v3", {"n_routed_experts": 4})])
def test_another_models_head_is_refused(model, tmp_path, family, changes):
    with pytest.raises(UserError, match="doesn't fit"):
        beside(save_target_with_head(tmp_path / "other", family, **changes), model)


@pytest.mark.parametrize("name", ["mlp.experts.3.up_proj.weight", "mlp.gate.e_score_correction_bias"])
def test_an_export_that_is_not_the_head_is_not_published(model, tmp_path, monkeypatch, name):
    def spoilt(draft, dtype):
        tensors = to_tensors(draft, dtype)
        return tensors | {LAYER + name: -tensors[LAYER + name]}

    monkeypatch.setattr(export, "to_tensors", spoilt)
    with pytest.raises(RuntimeError, match="not the trained one"):
        export.export_draft(read_draft(model), tmp_path / "draft", torch.bfloat16)
    assert not (tmp_path / "draft").exists()
