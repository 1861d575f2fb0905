"""Tuning a model's own head, through the recipes."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from megatron_ext import api
from megatron_ext.methods import SHIPPED
from megatron_ext.mtp.published import read_draft
from megatron_ext.run.drafts import load_draft, shipped_head
from megatron_ext.run.session import open_session
from tests.support.drafts import relative_error
from tests.support.hub import mirror
from tests.support.mtp import FAMILIES, edit_config, save_target_with_head, split_into_shards, store_in_fp8
from tests.support.runs import ROOT, column, contents, draft_difference, evaluate, export, train
from tests.support.targets import byte_tokenizer, save_target

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tiny_data, tmp_path):
    overrides = ["draft=mtp", f"target.name={tmp_path / 'target'}", f"output_dir={tmp_path / 'run'}"]
    overrides += [f"data.train={tiny_data[0]}", "data.held_out=0", "train.global_batch_size=5", "train.max_steps=3"]
    return [*overrides, "eval.max_new_tokens=6", "log.every=1", "log.tensorboard=false", "parallel.device=cpu"]


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_starts_from_the_shipped_head_and_exports_only_that(family, settings, tiny_data, tmp_path, log):
    target = save_target_with_head(tmp_path / "target", family)
    shipped, untouched = read_draft(target), contents(target)
    result = train(*settings, f"data.eval={tiny_data[1]}")
    tuned = read_draft(result.draft)
    for name, weight in shipped.state_dict().items():
        assert 0 < relative_error(tuned.get_parameter(name).detach(), weight) < 0.2, name
    assert tuned.spec.router_bias == shipped.spec.router_bias
    assert all(name.startswith(("mtp.", "model.layers.2.")) for name in tensors_in(result.draft))
    assert contents(target) == untouched
    assert result.evaluation["baseline"]["draft"] == SHIPPED
    assert "has no use for" not in log.text
    card = (result.draft / "README.md").read_text()
    assert """vllm serve /path/to/target --speculative-config '{"method": "mtp", "model": "/path/to/draft",""" in card
    assert "python -m sglang.launch_server" in card
    assert "# TensorRT-LLM: " in card
    assert str(tmp_path) not in card + (result.draft / "config.json").read_text()


def test_a_resumed_run_from_a_cache_is_an_unbroken_live_one(settings, tmp_path):
    save_target_with_head(tmp_path / "target", "deepseek_v3")
    settings += ["precision=fp32", "target.dtype=float32"]
    train(*settings, "features.cache=never", f"output_dir={tmp_path / 'unbroken'}")
    assert train(*settings, "features.cache=always", "train.exit_after_steps=1").draft is None
    train(*settings, "features.cache=always")
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), rel=1e-5)
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") < 1e-4


def test_a_fine_tune_that_lost_its_head_starts_from_its_bases(settings, tmp_path):
    base = save_target_with_head(tmp_path / "base", "glm4_moe")
    shipped = read_draft(base)
    (base / split_into_shards(base)[0]).unlink()  # It holds none of the head.
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    changes = {"num_nextn_predict_layers": 0, "rope_parameters": rope}
    save_target(tmp_path / "target", "glm4_moe", seed=1, **FAMILIES["glm4_moe"] | changes)
    with pytest.raises(api.UserError, match=r"target has no MTP head in its files.*set draft\.path"):
        train(*settings)
    draft = train(*settings, f"draft.path={base}", "optimizer.lr=1e-6").draft
    assert relative_error(read_draft(draft).fc.weight.detach(), shipped.fc.weight.detach()) < 1e-3
    config = json.loads((draft / "config.json").read_text())
    assert (config["rope_parameters"], config["num_nextn_predict_layers"]) == (rope, 1)
    assert """--hf-overrides '{"num_nextn_predict_layers": 1}'""" in (draft / "README.md").read_text()

    again = train(*settings, f"draft.path={draft}", f"output_dir={tmp_path / 'again'}").draft
    assert 0 < draft_difference(again.parent, draft.parent) < 0.2


def test_the_head_of_an_fp8_target_is_exported_in_its_form_without_the_target(settings, tmp_path):
    target = save_target_with_head(tmp_path / "target", "deepseek_v3")
    store_in_fp8(target, (8, 8))
    theirs = {name: tensor.clone() for name, tensor in tensors_in(target).items() if "layers.2." in name}
    train(*settings)
    shutil.rmtree(target)
    shutil.rmtree(tmp_path / "run" / "draft")
    ours = tensors_in(export(f"output_dir={tmp_path / 'run'}"))
    assert {name: (t.dtype, t.shape) for name, t in ours.items()} == {n: (t.dtype, t.shape) for n, t in theirs.items()}
    assert torch.float8_e4m3fn in {tensor.dtype for tensor in ours.values()}


def test_the_shipped_head_is_a_draft_by_name(settings, tiny_target, tmp_path, log):
    target = save_target_with_head(tmp_path / "target", "qwen3_next")
    expected = tensors_in(target)["mtp.fc.weight"].clone()
    split_into_shards(target)
    with open_session(api.load_config([*settings, "draft=eagle3"])) as session:
        assert shipped_head(session) == SHIPPED
        assert torch.equal(load_draft(session, SHIPPED).fc.weight.cpu(), expected)
    assert log.text.count("Copied the MTP head") == 1
    headless = save_target(tmp_path / "headless", "glm4_moe", **FAMILIES["glm4_moe"])
    for other in (tiny_target, headless):
        with open_session(api.load_config([*settings, f"target.name={other}"])) as session:
            assert shipped_head(session) is None
    assert "No draft is compared" not in log.text


@pytest.mark.parametrize("kind", ["whole", "bare"])
def test_from_the_hub_only_the_heads_shards_are_fetched_and_none_in_a_dry_run(kind, settings, tmp_path):
    base = save_target_with_head(tmp_path / "base", "glm4_moe")
    save_target(tmp_path / "target", "glm4_moe", seed=1, **FAMILIES["glm4_moe"])
    shards = split_into_shards(base)

    def fetched():
        return sorted(path.name for path in (tmp_path / "hub").glob("*/snapshots/*/*.safetensors"))

    with mirror(tmp_path / "hub", kind) as hub:
        hub.repositories["maker/base"] = base
        for override in ("draft.path=maker/base", "target.name=maker/base"):
            train(*settings, override, "dry_run=true")
        assert fetched() == []
        train(*settings, "draft.path=maker/base", "train.max_steps=1")
    assert fetched() == shards[1:]


def test_the_shipped_head_is_measured_untrained_and_is_another_drafts_baseline(settings, tiny_data, tmp_path, log):
    save_target_with_head(tmp_path / "target", "glm4_moe")
    alone = evaluate(*settings, f"data.eval={tiny_data[1]}", f"output_dir={tmp_path / 'alone'}")
    assert (alone["draft"], alone["baseline"]) == (SHIPPED, None)
    assert not (tmp_path / "alone" / "checkpoints").exists()
    baseline = train(*settings, f"data.eval={tiny_data[1]}", "draft=eagle3", "draft.taps=[1]").evaluation["baseline"]
    assert (baseline["draft"], baseline["rounds"]) == (SHIPPED, alone["rounds"])
    assert "The target ships with an MTP head" in log.text


def test_a_stored_checkpoint_exports_the_stored_head(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "stored" / "v2_mtp", tmp_path / "stored")
    expected = read_draft(stored / "draft")
    found = read_draft(export(f"output_dir={stored / 'run'}"))
    assert found.spec == expected.spec
    assert all(torch.equal(found.get_parameter(name), weight) for name, weight in expected.state_dict().items())


def save_config_alone(folder, family, **settings):
    AutoConfig.for_model(family, **settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {}, r"\(llama\) has no MTP head of a known kind"),
        ("glm4_moe_lite", {"num_nextn_predict_layers": 1}, r"\(glm4_moe_lite\) has an MTP head of a kind that can't"),
        ("deepseek_v3", {"num_nextn_predict_layers": 3}, r"\(deepseek_v3\) has an MTP head of 3 layers"),
        ("glm4_moe", {"hidden_act": "gelu"}, "has hidden_act=gelu"),
    ],
)
def test_another_kind_is_refused_by_name_with_no_weights(family, changes, message, settings, tmp_path, log):
    edit_config(save_config_alone(tmp_path / "target", family), **changes)
    with pytest.raises(api.UserError, match=message):
        train(*settings)
    if "num_nextn_predict_layers" in changes:
        with open_session(api.load_config([*settings, "draft=eagle3"])) as session:
            assert shipped_head(session) is None
        assert re.search(f"No draft is compared with the target's own MTP head.*{message}", log.text)


@pytest.mark.parametrize(
    ("override", "message"),
    [("draft.freeze_head=false", r"Remove draft\.freeze_head"), ("draft.vocab_size=99", "the target's whole head")],
)
def test_its_head_can_be_neither_trained_nor_pruned(override, message, settings, tmp_path):
    save_target_with_head(tmp_path / "target", "glm4_moe")
    with pytest.raises(api.UserError, match=message):
        train(*settings, override)


def test_a_dry_run_sizes_the_head_of_a_671b_model(settings, tmp_path, log):
    """transformers' defaults are DeepSeek-V3's sizes."""
    save_config_alone(tmp_path / "target", "deepseek_v3")
    with pytest.raises(api.UserError, match="does not fit on 8 x h100"):
        train(*settings, "dry_run=true", "parallel.device=auto", "parallel=fsdp", "slurm.gpus_per_node=8")
    hidden, experts = 7168, 257 * 3 * 7168 * 2048
    attention = hidden * (1536 + 576 + 128 * 128) + 1536 * 128 * 192 + 512 * 128 * 256 + 1536 + 512
    parameters = experts + attention + 256 * hidden + 2 * hidden**2 + 5 * hidden
    assert f"parameters: target 671,026,404,352, draft {parameters:,}" in log.text
    state = float(re.search(r"draft, gradients and optimizer: (\S+) GB", log.text)[1])
    assert state == pytest.approx(parameters * (2 + 8 + 12 / 8) / 1e9, rel=0.01)
    assert f"host memory: {parameters * 4 / 1e9:,.2f} GB" in log.text
