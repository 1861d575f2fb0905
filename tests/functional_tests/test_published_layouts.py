"""A model's files load as its publisher laid them out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from megatron_ext import api
from megatron_ext.files import content_digest
from megatron_ext.mtp.published import read_draft
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from tests.support.drafts import relative_error
from tests.support.hub import mirror
from tests.support.mtp import FAMILIES, edit_config, lay_out, save_target_with_head
from tests.support.runs import draft_difference, train
from tests.support.targets import load_target, save_target
from tests.support.vision import load_vision_target, save_vision_target

INDEX = "model.safetensors.index.json"


def states(target):
    return target.read(torch.arange(20), [20]).final


@pytest.mark.parametrize("kind", ["whole", "bare"])
@pytest.mark.parametrize("body", ["model-00001-of-00001", "model", "layers[0]"])
def test_each_file_that_the_index_names_is_fetched_once(tmp_path, kind, body):
    model = save_target_with_head(tmp_path / "model", "glm4_moe")
    expected = states(load_target(model, []))
    lay_out(model, lambda _, name: f"{'mtp' if 'layers.2.' in name else body}.safetensors")
    save_file({"unwanted": torch.ones(1)}, model / "consolidated.safetensors")
    with mirror(tmp_path / "hub", kind) as hub:
        hub.repositories["maker/model"] = model
        assert torch.equal(states(load_target("maker/model", [])), expected)
        hub.asked.clear()
        fetched = TargetFiles(TargetConfig("maker/model")).weight_files
        assert not [path for path in hub.asked if path.endswith(".safetensors")]
    assert {path.stem for path in fetched[0].parent.glob("*.safetensors")} == {body, "mtp"}


def test_a_model_with_its_head_beside_it_keeps_the_name_that_stored_runs_have_for_it(tmp_path):
    model = save_target_with_head(tmp_path / "model", "glm4_moe")
    lay_out(model, lambda _, name: f"{'mtp' if 'layers.2.' in name else 'model-1'}.safetensors")
    stored = content_digest([model / "config.json", model / "model-1.safetensors"], tmp_path / "memo")
    assert TargetFiles(TargetConfig(str(model))).fingerprint(tmp_path / "memo") == stored


def test_an_index_left_over_is_passed_by_and_a_wrong_one_is_refused(tmp_path):
    model = save_target(tmp_path)
    (model / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "gone.safetensors"}}))
    assert load_target(model, [])
    (model / "model.safetensors").rename(model / "model-1.safetensors")
    with pytest.raises(api.UserError, match=r"lacks gone\.safetensors, which its index names"):
        load_target(model, [])
    for name in ("../other.safetensors", "pickled.bin"):
        (model / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
        with pytest.raises(api.UserError, match="doesn't map tensors to safetensors files of its folder"):
            load_target(model, [])


def save_adapter(folder, base, layers):
    """`layers` maps each name in the adapter to a layer of a model, to which the change is added too."""
    folder.mkdir()
    matrices = {}
    for name, layer in layers.items():
        down, up = 0.3 * torch.randn(2, layer.in_features), 0.3 * torch.randn(layer.out_features, 2)
        matrices |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        layer.weight.data += 2 * up @ down
    save_file(matrices, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("family", "text", "tower"),
    [
        ("qwen2_5_vl", "model", "visual"),
        ("qwen2_5_vl", "model.language_model", "model.visual"),
        ("qwen3_5", "model", None),
        ("qwen3_5", "model.language_model", "model.visual"),
        ("gemma3", "language_model.model", "vision_tower.vision_model"),
        ("llava", "language_model.model", "vision_tower.vision_model"),
    ],
)
def test_an_adapter_is_merged_under_any_of_its_names_with_images_or_without(tmp_path, family, text, tower):
    base = save_vision_target(tmp_path / "base", family)
    merged = AutoModelForImageTextToText.from_pretrained(base)
    layers = {f"{text}.layers.1.mlp.up_proj": merged.get_decoder().layers[1].mlp.up_proj}
    if tower:
        inside = merged.get_encoder("image").named_modules(prefix=tower)
        layers |= {name: layer for name, layer in inside if type(layer) is torch.nn.Linear}
    adapter = save_adapter(tmp_path / "adapter", base, layers)
    with torch.no_grad():
        expected = merged.get_decoder()(torch.arange(20)[None]).last_hidden_state[0]
    assert relative_error(states(load_target(adapter, [])), expected) < 1e-5
    assert relative_error(states(load_target(base, [])), expected) > 0.01
    found = load_vision_target(adapter, []).model.state_dict()
    assert all(torch.allclose(found[name], weight, atol=1e-6) for name, weight in merged.state_dict().items())


@pytest.mark.parametrize("name", ["model.visual.blocks.9.attn.proj", "model.language_model.layers.99.mlp.up_proj"])
def test_a_matrix_of_a_layer_that_the_base_lacks_is_refused_even_on_text(tmp_path, name):
    base = save_vision_target(tmp_path / "base", "qwen3_5")
    with pytest.raises(api.UserError, match=f"has base_model.model.{name}.lora_A.weight, .*LoRA"):
        load_target(save_adapter(tmp_path / "adapter", base, {name: torch.nn.Linear(4, 4)}), [])


def test_a_nextn_folder_is_the_head_of_the_model_that_it_was_cut_from(tiny_data, tmp_path):
    base, nextn = save_target_with_head(tmp_path / "base", "deepseek_v3"), tmp_path / "nextn"
    shutil.copytree(base, nextn)
    head = {name: one for name, one in load_file(base / "model.safetensors").items() if "layers.2." in name}
    save_file({name.replace("layers.2.", "layers.0."): one for name, one in head.items()}, nextn / "model.safetensors")
    lay_out(nextn, lambda *_: "nextn_layer_parameters.safetensors")
    edit_config(nextn, architectures=["DeepseekV3ForCausalLMNextN"], num_hidden_layers=1)
    target = save_target(tmp_path / "target", "deepseek_v3", seed=1, **FAMILIES["deepseek_v3"])
    settings = ["draft=mtp", f"target.name={target}", f"data.train={tiny_data[0]}", "data.held_out=0"]
    settings += ["train.max_steps=1", "log.tensorboard=false", "parallel.device=cpu"]
    train(*settings, f"draft.path={base}", f"output_dir={tmp_path / 'from base'}")
    with mirror(tmp_path / "hub") as hub:
        hub.repositories["maker/nextn"] = nextn
        train(*settings, "draft.path=maker/nextn", f"output_dir={tmp_path / 'from nextn'}")
    assert draft_difference(tmp_path / "from nextn", tmp_path / "from base") == 0
    (copied,) = tmp_path.glob("from nextn/cache/mtp-head-*")  # This is what is served if training brings no gain.
    assert read_draft(copied).spec == read_draft(base).spec
