import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3 import export
from megatron_ext.eagle3.export import export_draft
from megatron_ext.eagle3.published import read_draft
from megatron_ext.eagle3.spec import spec_for
from megatron_ext.errors import UserError
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from tests.support.drafts import SPEC, random_draft
from tests.support.targets import FAMILIES, save_target

TAPS = "eagle_aux_hidden_state_layer_ids"
PRUNED = replace(SPEC, target_vocab_size=12, vocab_size=3, taps=[2, 16, 29])


@pytest.fixture
def exported(tmp_path):
    draft = random_draft(PRUNED, torch.tensor([1, 5, 9]))
    export_draft(draft, tmp_path / "draft", torch.float32)
    return draft, tmp_path / "draft"


def stored(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def store(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def assert_same(found, expected):
    assert found.spec == expected.spec
    torch.testing.assert_close(found.vocabulary, expected.vocabulary)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_folder_is_what_the_engines_read(exported):
    config, tensors = stored(exported[1])
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    layer += ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    assert set(tensors) == {"d2t", "t2d", "fc.weight", "norm.weight", "lm_head.weight"} | {
        f"midlayer.{x}.weight" for x in layer
    }
    assert tensors["d2t"].tolist() == [1, 4, 7]
    assert tensors["t2d"].nonzero()[:, 0].tolist() == [1, 5, 9]
    assert (config[TAPS], config["eagle_config"][TAPS]) == ([2, 16, 29], [1, 15, 28])
    assert (config["architectures"], config["draft_vocab_size"]) == (["LlamaForCausalLMEagle3"], 3)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_rope_scaling_is_carried_over_and_tying_is_not(tmp_path, family):
    files = TargetFiles(
        TargetConfig(str(save_target(tmp_path, family, vocab_size=64, eos_token_id=2, tie_word_embeddings=True)))
    )
    draft = random_draft(spec_for(files, DraftConfig(vocab_size=16)))
    export_draft(draft, tmp_path / "draft", torch.float32)
    rope, (config, _) = FAMILIES[family]["rope_parameters"], stored(tmp_path / "draft")
    assert config["rope_parameters"] == rope == {"rope_theta": config["rope_theta"], **config["rope_scaling"]}
    assert AutoConfig.from_pretrained(tmp_path / "draft").tie_word_embeddings is False
    assert_same(read_draft(tmp_path / "draft"), draft)


@pytest.mark.parametrize("lost", [{"norm_output": False}, {"rope_parameters": {"rope_theta": 9.0}}, {TAPS: [1, 2, 4]}])
def test_an_export_that_is_not_the_trained_draft_is_not_published(tmp_path, monkeypatch, lost):
    honest = export.engine_config
    monkeypatch.setattr(export, "engine_config", lambda *args: honest(*args) | lost)
    with pytest.raises(RuntimeError, match="not the trained one"):
        export_draft(random_draft(replace(SPEC, norm_output=True)), tmp_path / "draft", torch.float32)
    assert not list(tmp_path.iterdir())


def test_the_check_sees_a_decoder_that_disagrees_with_the_unroll(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.eagle3.model.rotate", lambda states, _: states)
    with pytest.raises(RuntimeError, match="logits differ"):
        export_draft(random_draft(), tmp_path / "draft", torch.float32)


def test_an_export_never_removes_the_users_files(exported):
    (exported[1] / "notes.txt").touch()
    with pytest.raises(UserError, match=r"notes\.txt"):
        export_draft(*exported, torch.float32)


def test_specforges_format(exported):
    draft, folder = exported
    config, tensors = stored(folder)
    for key in ("megatron_eagle_format", TAPS, "rope_parameters", "fc_norm", "norm_output", "norm_before_residual"):
        del config[key]
    store(folder, config, tensors)
    assert_same(read_draft(folder), draft)
    del config["eagle_config"]
    store(folder, config, tensors)
    assert read_draft(folder, target_layers=28).spec.taps == [2, 14, 25]


def test_speculators_format(exported):
    draft, folder = exported
    (layer, tensors), embedding = stored(folder), torch.randn(12, 16)
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "draft_vocab_size": 3,
        TAPS: [2, 16, 29],
    }
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    store(folder, config, tensors | {"embed_tokens.weight": embedding.bfloat16()})
    draft.spec = replace(draft.spec, norm_before_residual=True)
    assert_same(read_draft(folder, embedding=embedding), draft)
    with pytest.raises(UserError, match="embedding that is not the target's"):
        read_draft(folder, embedding=embedding.flip(0))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _, tensors: tensors.pop("d2t"), "no d2t"),
        (lambda _, tensors: tensors.update(d2t=torch.tensor([1, 5, 11])), "offsets, not ids"),
        (lambda _, tensors: tensors.pop("fc.weight"), "fc.weight"),
        (lambda _, tensors: tensors.update({"midlayer.self_attn.q_norm.weight": torch.ones(8)}), "q_norm"),
        (lambda config, _: config.pop("hidden_size"), "hidden_size"),
        (lambda config, _: config.update(megatron_eagle_format=2), "format version 2"),
    ],
)
def test_a_draft_that_would_accept_nothing_is_refused(exported, damage, cause):
    parts = stored(exported[1])
    damage(*parts)
    store(exported[1], *parts)
    with pytest.raises(UserError, match=cause):
        read_draft(exported[1])


def test_a_pickled_draft_is_never_opened(exported):
    (exported[1] / "model.safetensors").rename(exported[1] / "pytorch_model.bin")
    with pytest.raises(UserError, match="Convert it to safetensors"):
        read_draft(exported[1])
