"""A published draft is read whole, and may come from the model that the target was tuned from."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from megatron_ext import api
from megatron_ext.methods import method_of_folder
from megatron_ext.publishing.config_keys import require_known_keys
from megatron_ext.run.drafts import load_draft
from megatron_ext.run.session import open_session
from tests.support.runs import ROOT, column, draft_difference, train
from tests.support.targets import SIZES

STORED = ROOT / "tests" / "stored"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def z_lab_draft(folder, taps=(1, 3, 5), tensors=None, **keys):
    """A DFlash draft of one layer, for the tiny target."""
    shapes = {f"layers.0.self_attn.{part}_proj": (32, 32) for part in "qkvo"} | {"fc": (32, 32 * len(taps))}
    shapes |= {f"layers.0.mlp.{part}_proj": (32, 32) for part in ("gate", "up", "down")}
    shapes |= dict.fromkeys(["norm", "hidden_norm", "layers.0.input_layernorm"], (32,))
    shapes |= {"layers.0.post_attention_layernorm": (32,), **{f"layers.0.self_attn.{x}_norm": (8,) for x in "qk"}}
    torch.manual_seed(1)
    weights = {f"{name}.weight": torch.randn(shape) / 5 + (len(shape) == 1) for name, shape in shapes.items()}
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", **SIZES, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_key_value_heads": 4, "block_size": 16}
    config["dflash_config"] = {"mask_token_id": 280, "target_layer_ids": taps}
    folder.mkdir()
    save_file(weights | (tensors or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | keys))
    return f"draft.path={folder}"


def changed(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def check_keys(folder):
    require_known_keys(folder, method_of_folder(folder).config_keys)


@pytest.fixture
def dflash(tiny_run, tiny_data):
    open_depth = [setting for setting in tiny_run if not setting.startswith("draft.")]
    return [*open_depth, "draft=dflash", "train.max_steps=2", f"data.eval={tiny_data[1]}", "eval.max_new_tokens=6"]


# An MTP head has its target's config, which transformers reads.
OUR_OWN = [path for path in STORED.glob("**/draft/config.json") if "mtp" not in path.parents[1].name]


@pytest.mark.parametrize("config", [*STORED.glob("peers/*/config.json"), *OUR_OWN], ids=str)
def test_every_key_of_the_peers_drafts_and_of_our_own_is_accounted_for_and_no_other(config, tmp_path):
    check_keys(config.parent)
    shutil.copy(config, tmp_path)
    check_keys(changed(tmp_path, attn_logit_softcapping=None, logit_scale=1.0, partial_rotary_factor=1.0))
    with pytest.raises(api.UserError, match=r"has logit_scale=2, next_years_key=false, which"):
        check_keys(changed(tmp_path, logit_scale=2, next_years_key=False))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor=0.25"),
        (
            {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
            "final_logit_softcapping=30.0, attn_logit_softcapping=50.0",
        ),
        ({"eagle_config": {"use_last_layernorm": False}}, "eagle_config.use_last_layernorm=false"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 9}}, "rope_scaling.alpha=9"),
        ({"layer_types": ["chunked_attention"]}, "chunked_attention in layer_types"),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0}, "with no layer_types"),
    ],
)
@pytest.mark.parametrize("command", [api.train, api.evaluate])
def test_a_key_that_changes_the_computation_is_refused_by_name(dflash, tmp_path, command, keys, named):
    start = z_lab_draft(tmp_path / "start", **keys)
    with pytest.raises(api.UserError, match=named):
        command(api.load_config([*dflash, start, f"eval.draft={tmp_path / 'start'}"]))
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_run_that_an_earlier_release_began_goes_on_with_its_block_and_without_the_key(dflash, tmp_path):
    start = z_lab_draft(tmp_path / "start")
    train(*dflash, start, "draft.depth=7", "train.exit_after_steps=1")
    changed(tmp_path / "start", partial_rotary_factor=0.25)
    assert json.loads((train(*dflash, start).draft / "config.json").read_text())["block_size"] == 8


def test_a_base_models_draft_starts_the_draft_for_its_fine_tune(dflash, tiny_target, tmp_path):
    tuned = load_file(tiny_target / "model.safetensors")
    base = {name: tuned[name] + 0.05 * torch.randn_like(tuned[name]) for name in (EMBEDDING, HEAD)}
    result = train(*dflash, z_lab_draft(tmp_path / "with", tensors=base))
    train(*dflash, z_lab_draft(tmp_path / "without"), f"output_dir={tmp_path / 'plain'}")
    assert column(tmp_path / "run", "loss") == column(tmp_path / "plain", "loss")
    assert draft_difference(tmp_path / "run", tmp_path / "plain") == 0
    assert not {"embed_tokens.weight", HEAD} & load_file(result.draft / "model.safetensors").keys()

    for name in base:
        other = z_lab_draft(tmp_path / name, tensors={name: torch.randn_like(base[name])})
        with pytest.raises(api.UserError, match="is not the target's, nor that of a model which the target was tuned"):
            train(*dflash, other, f"output_dir={tmp_path / 'refused'}")


def test_only_a_copy_that_differs_is_kept_for_evaluation(dflash, tiny_target, tmp_path):
    """test_serving_drafts.py has vLLM judge the guesses that it then makes."""
    tensors = load_file(tiny_target / "model.safetensors")
    tensors[EMBEDDING][100] += 1e-3
    z_lab_draft(tmp_path / "start", tensors={name: tensors[name] for name in (EMBEDDING, HEAD)})
    with open_session(api.load_config(dflash)) as session:
        draft = load_draft(session, str(tmp_path / "start"))
        assert torch.equal(draft.served_embedding(session.embedding_and_head.embedding), tensors[EMBEDDING])
    assert draft.brought_head is None


def test_a_draft_keeps_its_block_and_its_tap_on_the_last_layer(dflash, tmp_path, log):
    start = z_lab_draft(tmp_path / "start", taps=(1, 4, 6))
    config = api.load_config([*dflash, start])
    result = api.train(config)
    assert config.draft.depth is None  # It may serve for another draft.
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["draft"]["depth"] == 15
    exported = json.loads((result.draft / "config.json").read_text())
    assert (exported["block_size"], exported["dflash_config"]["target_layer_ids"]) == (16, [1, 4, 6])
    card = (result.draft / "README.md").read_text()
    most = max(row["num_draft_tokens"] or 0 for row in result.evaluation["serving"]["by_load"])
    assert f'"num_speculative_tokens": {most or 15}' in card
    assert [row["num_draft_tokens"] for row in result.evaluation["by_chain_length"]] == list(range(1, 16))
    assert "no launch line for SGLang" in log.text.partition("Training for")[0]
    assert "# SGLang: not known to give a draft the last layer's output of a LlamaForCausalLM." in card

    elsewhere = [*dflash, f"output_dir={tmp_path / 'evaluation'}"]
    with pytest.raises(api.UserError, match=r"eval\.draft="):
        api.evaluate(api.load_config([*elsewhere, start]))
    evaluation = api.evaluate(api.load_config([*elsewhere, start.replace("draft.path", "eval.draft")]))
    assert evaluation["num_draft_tokens"] == 15

    shorter = train(*dflash, start, "draft.depth=4", f"output_dir={tmp_path / 'shorter'}")
    assert json.loads((shorter.draft / "config.json").read_text())["block_size"] == 5
