import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, LlamaConfig

from megatron_ext.eagle3 import export
from megatron_ext.eagle3.engine_form import UNUSED_TAP
from megatron_ext.eagle3.export import export_draft
from megatron_ext.eagle3.launch_lines import launch_lines
from megatron_ext.eagle3.published import read_draft
from megatron_ext.eagle3.spec import spec_for
from megatron_ext.errors import UserError
from megatron_ext.kernels.torch_elementwise import rotate
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.served import ServedTarget
from tests.support.drafts import SPEC, random_draft
from tests.support.paper import paper_config
from tests.support.runs import ROOT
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
    draft = random_draft(spec_for(files, paper_config(vocab_size=16)))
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
    with pytest.raises(UserError, match=r"embedding in .* is not the target's"):
        read_draft(folder, embedding=-embedding)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _, tensors: tensors.pop("d2t"), "no d2t"),
        (lambda _, tensors: tensors.update(d2t=torch.tensor([1, 5, 11])), "offsets, not ids"),
        (lambda _, tensors: tensors.pop("fc.weight"), "fc.weight"),
        (lambda _, tensors: tensors.update({"midlayer.self_attn.q_norm.weight": torch.ones(8)}), "q_norm"),
        (lambda config, _: config.pop("hidden_size"), "hidden_size"),
        (lambda config, _: config.update(megatron_eagle_format=3), "format version 3"),
    ],
)
def test_a_draft_that_would_accept_nothing_is_refused(exported, damage, cause):
    parts = stored(exported[1])
    damage(*parts)
    store(exported[1], *parts)
    with pytest.raises(UserError, match=cause):
        read_draft(exported[1])


def files_of(folder, **config):
    LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=8).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return TargetFiles(TargetConfig(str(folder)))


@pytest.mark.parametrize(
    ("rope", "positions"),
    [({}, 8192), ({"rope_type": "linear", "factor": 2.0}, 4096), ({"rope_type": "yarn", "factor": 4.0}, 8192)],
)
def test_the_config_has_the_targets_dtype_and_context_and_the_draft_is_the_same(tmp_path, rope, positions):
    scaled = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    files = files_of(tmp_path / "target", dtype="bfloat16", max_position_embeddings=4096, rope_parameters=scaled)
    draft = random_draft(replace(SPEC, rope=SPEC.rope | rope, norm_before_fc=True))
    export_draft(draft, tmp_path / "draft", torch.float32, ServedTarget.of(files))
    (config, _), loaded = stored(tmp_path / "draft"), read_draft(tmp_path / "draft")
    assert (config["dtype"], config["max_position_embeddings"]) == ("bfloat16", positions)
    assert config["eagle_config"]["norm_before_fc"]
    torch.testing.assert_close(loaded.state_dict(), draft.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded.rotary.frequencies, draft.rotary.frequencies)


@pytest.mark.parametrize("taps", [[1, 30, 58], [2, 30, 58], [3, 30, 58]])
def test_sglang_gets_a_line_for_deepseek_exactly_when_it_would_capture_our_taps(taps):
    spec, target = replace(SPEC, taps=taps), ServedTarget("a/b", architecture="DeepseekV3ForCausalLM")
    ids = export.engine_config(spec, torch.float32, target)["eagle_config"][TAPS]
    captured = [layer + (ids[0] == 1) for layer in ids]
    assert (captured == taps) == ("sglang.launch_server" in launch_lines(spec, target, "draft", 3)[1]) == (taps[0] > 1)


@pytest.mark.parametrize(
    ("hidden", "theirs", "ours"), [(5120, (24, 4), (16, 4)), (5120, (96, 8), (64, 8)), (32, (3, 3), (2, 1))]
)
def test_heads_that_dont_divide_the_width_become_ones_that_do(tmp_path, hidden, theirs, ours):
    heads = {"num_attention_heads": theirs[0], "num_key_value_heads": theirs[1]}
    spec = spec_for(files_of(tmp_path, model_type="qwen3", hidden_size=hidden, **heads), paper_config())
    assert (spec.heads, spec.kv_heads) == ours
    assert LlamaConfig(**export.engine_config(spec, torch.float32, ServedTarget("a/b"))).head_dim == 128


@pytest.mark.parametrize(
    "named",
    [
        {"eagle_config": {TAPS: [1, 15, 28]}},
        {"target_layer_ids": [1, 15, 28]},
        {"eagle_config": {"layer_ids": [2, 16, 29]}},
    ],
)
def test_taps_that_an_engine_may_miss_are_read_and_the_mend_is_named(exported, named, log):
    read_draft(exported[1])
    assert not log.text
    config, tensors = stored(exported[1])
    store(exported[1], config | {TAPS: None, "eagle_config": {}} | named, tensors)
    assert_same(read_draft(exported[1], target_layers=40), exported[0])
    assert f'add "{TAPS}": [2, 16, 29]' in log.text


def test_interleaved_rope_gives_the_scores_that_it_was_trained_with(exported, log):
    (draft, folder), (config, tensors) = exported, stored(exported[1])
    store(folder, config | {"rope_is_neox_style": False}, tensors)
    loaded, inputs, positions = read_draft(folder), torch.randn(5, 32), torch.arange(5)
    turns = torch.polar(torch.ones(5, 1, 4), positions[:, None, None] * draft.rotary.frequencies)

    def interleaved(states):
        return torch.view_as_real(torch.view_as_complex(states.unflatten(-1, (4, 2))) * turns).flatten(-2)

    def scores(attention, turn):
        query, key = (turn(part(inputs).unflatten(-1, (-1, 8))) for part in (attention.q_proj, attention.k_proj))
        return torch.einsum("qhd,kgd->qhkg", query, key)

    found = scores(loaded.midlayer.self_attn, lambda states: rotate(states, loaded.rotary(positions, torch.float32)))
    torch.testing.assert_close(found, scores(draft.midlayer.self_attn, interleaved))
    assert "vLLM ignores that key" in log.text


def test_a_draft_with_no_head_gets_a_copy_of_the_targets(tmp_path):
    draft, folder = random_draft(replace(SPEC, vocab_size=SPEC.target_vocab_size)), tmp_path / "draft"
    export_draft(draft, folder, torch.float32)
    config, tensors = stored(folder)
    head = tensors.pop("lm_head.weight")
    store(folder, config | {"draft_vocab_size": None}, tensors)
    loaded = read_draft(folder, head=head)
    assert_same(loaded, draft)
    assert loaded.lm_head.weight.data_ptr() != head.data_ptr()  # Training it must leave the target alone.


def test_a_pickled_draft_is_never_opened(exported):
    (exported[1] / "model.safetensors").rename(exported[1] / "pytorch_model.bin")
    with pytest.raises(UserError, match="Convert it to safetensors"):
        read_draft(exported[1])


def test_a_deeper_draft_with_a_window_is_read_back_and_sglang_is_told_the_window(tmp_path):
    draft = random_draft(replace(PRUNED, taps=[1, 4, 9, 16, 29], layers=3, window=12, fc_norm=True))
    export.export_draft(draft, tmp_path / "draft", torch.float32)
    config, tensors = stored(tmp_path / "draft")
    assert (config["num_hidden_layers"], config["sliding_window"], config["use_sliding_window"]) == (3, 12, True)
    assert tensors["layers.2.self_attn.q_proj.weight"].shape[1] == PRUNED.hidden_size
    assert_same(read_draft(tmp_path / "draft"), draft)
    _, sglang, trtllm = launch_lines(draft.spec, ServedTarget("a/b", architecture="LlamaForCausalLM"), "draft", 3)
    assert "--speculative-draft-window-size 11" in sglang
    assert trtllm.startswith("#")


@pytest.mark.parametrize(("tap", "served"), [(1, [1, 2]), (5, [4, 5])])
@pytest.mark.parametrize("fc_norm", [False, True])
def test_what_is_added_for_sglang_changes_nothing_for_a_reader_that_takes_it_as_it_is(tmp_path, tap, served, fc_norm):
    draft, folder = random_draft(replace(SPEC, taps=[tap], layers=2, fc_norm=fc_norm)), tmp_path / "draft"
    export_draft(draft, folder, torch.float32)
    assert_same(read_draft(folder), draft)
    config, tensors = stored(folder)
    assert torch.equal(tensors["layers.1.hidden_norm.weight"], tensors["layers.1.input_layernorm.weight"])

    store(folder, config | {UNUSED_TAP: None}, tensors)
    plain, taps = read_draft(folder), torch.randn(9, 2, SPEC.hidden_size)
    assert plain.spec.taps == served
    features = plain.fc(plain.fc_inputs(taps.flatten(1)))
    torch.testing.assert_close(features, draft.fc(draft.fc_inputs(taps[:, served.index(tap)])))

    for name in ("layers.1.hidden_norm.weight", "fc.weight"):
        store(folder, config, tensors | {name: tensors[name] + 1})
        with pytest.raises(UserError, match=name):
            read_draft(folder)


def test_a_stored_export_of_version_2_is_the_draft_that_was_written():
    folder = ROOT / "tests" / "stored" / "v2_draft"
    draft, expected = read_draft(folder / "draft"), load_file(folder / "trained.safetensors")
    assert (draft.spec.taps, draft.spec.layers) == ([3], 2)
    torch.testing.assert_close(draft.state_dict(), expected, rtol=0, atol=0)
