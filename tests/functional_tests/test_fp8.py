"""Training on states that the target computes in FP8, and the sizes that follow the device."""

import json
import re
import shutil

import pytest
import torch
import yaml
from safetensors import safe_open

from megatron_ext import api
from megatron_ext.errors import UserError
from megatron_ext.features.fidelity import Fidelity
from megatron_ext.kernels import fp8 as kernels
from megatron_ext.run import fp8
from megatron_ext.run.needs import Need
from megatron_ext.settings import device
from megatron_ext.target import fp8 as target_fp8
from tests.support.drafts import relative_error
from tests.support.runs import column, draft_difference, train
from tests.support.targets import load_target, save_target

SHORT = ["train.max_steps=2", "features.cache=never"]


def stored(folder, key):
    section, name = key.split(".")
    return yaml.safe_load((folder / "config.yaml").read_text())[section][name]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`auto` then tries FP8 here. A random model's logits nearly tie, so its limits are wider."""
    monkeypatch.setattr(fp8, "_reason_not_to_try", lambda *_: None)
    monkeypatch.setattr(fp8, "LEAST_AGREEMENT", 0.4)
    monkeypatch.setattr(fp8, "MOST_ERROR", 0.4)


def test_a_rows_states_do_not_depend_on_its_batch_and_the_target_stays_exact(tmp_path):
    target = load_target(save_target(tmp_path, "qwen2", num_hidden_layers=2), [1])
    tokens = torch.randint(256, (30,))
    exact = target.read_packed(tokens, [10, 20]).final
    with target_fp8.Fp8Copy(target).in_use():
        packed, alone = target.read_packed(tokens, [10, 20]).final, target.read_packed(tokens[:10], [10]).final
    assert 0.01 < relative_error(packed, exact) < 0.2
    assert relative_error(packed[:10], alone) < 1e-5
    assert torch.equal(target.read_packed(tokens, [10, 20]).final, exact)


def test_the_gpus_product_is_the_plain_one(monkeypatch):
    """torch has the same product on a CPU."""
    rows, weight, bias = torch.randn(7, 32) * torch.arange(7)[:, None], torch.randn(48, 32), torch.randn(48)
    operands = (kernels.quantise_in_torch(rows), kernels.quantise_in_torch(weight), bias, torch.bfloat16)
    plain = kernels.multiply(*operands).float()
    assert relative_error(plain, rows @ weight.T + bias) < 0.05
    monkeypatch.setattr(kernels, "has_fp8", lambda _: True)
    assert relative_error(kernels.multiply(*operands).float(), plain) < 0.01


def test_training_reads_fp8_and_evaluation_the_exact_target(tiny_run, tiny_data, tmp_path, log):
    settings = [*tiny_run, *SHORT, f"data.eval={tiny_data[1]}", "eval.sample=true"]
    evaluation = train(*settings, "target.fp8=true").evaluation
    assert "states in FP8. On a sample of the rows" in log.text
    assert api.evaluate(api.load_config([*settings, "target.fp8=false"])) == evaluation
    train(*settings, f"output_dir={tmp_path / 'exact'}")
    assert (stored(tmp_path / "run", "target.fp8"), stored(tmp_path / "exact", "target.fp8")) == (True, False)
    losses, exact_losses = column(tmp_path / "run", "loss"), column(tmp_path / "exact", "loss")
    assert losses != exact_losses
    assert losses == pytest.approx(exact_losses, rel=0.1)


@pytest.mark.parametrize("began_in_fp8", [True, False])
def test_a_stored_run_resumes_as_it_began(tiny_run, tmp_path, request, began_in_fp8):
    began = f"target.fp8={began_in_fp8}"
    train(*tiny_run, *SHORT, began, f"output_dir={tmp_path / 'whole'}")
    train(*tiny_run, *SHORT, began, "train.exit_after_steps=1")
    if not began_in_fp8:
        request.getfixturevalue("as_on_a_gpu")
    train(*tiny_run, *SHORT)
    assert draft_difference(tmp_path / "run", tmp_path / "whole") == 0


def test_a_cache_knows_how_its_states_were_made(tiny_run, tmp_path, log):
    settings = [*tiny_run, "train.max_steps=2", "features.cache=always", f"features.dir={tmp_path / 'features'}"]
    rounded = api.cache_features(api.load_config([*settings, "target.fp8=true"]))
    with safe_open(next(rounded.glob("shard-*")), "pt") as shard:
        assert shard.metadata()["computed_in"] == "fp8"
    log.clear()
    train(*settings)
    assert stored(tmp_path / "run", "target.fp8") is True
    assert "Loading the layers" not in log.text
    train(*tiny_run, *SHORT, "target.fp8=true", f"output_dir={tmp_path / 'live'}")
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "live", "loss"), rel=1e-4)
    shutil.rmtree(tmp_path / "run")
    assert api.cache_features(api.load_config([*settings, "target.fp8=false"])) != rounded
    train(*settings)
    assert stored(tmp_path / "run", "target.fp8") is False


def test_the_limits_are_those_of_the_manual():
    found = [fp8._is_close(Fidelity(*figures)) for figures in [(0.9, 0.15), (0.899, 0.01), (1, 0.151)]]
    assert found == [True, False, False]


@pytest.mark.parametrize("fault", [None, "disagrees", "fails"])
def test_auto_stays_exact_unless_a_sample_agrees(tiny_run, tmp_path, as_on_a_gpu, monkeypatch, fault):
    multiply = target_fp8.multiply
    if fault:
        wrong = {"disagrees": lambda *operands: -multiply(*operands), "fails": lambda *_: 1 / 0}
        monkeypatch.setattr(target_fp8, "multiply", wrong[fault])
        with pytest.raises(UserError, match=r"target\.fp8=false"):
            train(*tiny_run, *SHORT, "target.fp8=true")
    train(*tiny_run, *SHORT)
    assert stored(tmp_path / "run", "target.fp8") is (fault is None)


def test_states_captured_in_generation_stay_out_of_an_fp8_cache(tiny_run, tiny_data, tmp_path, log):
    generation = ["data.train=null", f"generate.prompts={tiny_data[1]}", "generate.max_new_tokens=4"]
    settings = [*tiny_run, *generation, "features.cache=always"]
    api.generate(api.load_config(settings))
    assert list((tmp_path / "run" / "features").glob("captured-*/*"))
    api.cache_features(api.load_config([*settings, "target.fp8=true"]))
    assert "Generation captured them all" not in log.text


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    """Only its config, which is all that a dry run reads."""
    folder = save_target(tmp_path_factory.mktemp("8b"), "qwen3", num_hidden_layers=1)
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "layer_types": None}
    config = json.loads((folder / "config.json").read_text()) | shape | {"max_position_embeddings": 40960}
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return folder


@pytest.mark.parametrize(
    ("gigabytes", "in_fp8", "least_tokens", "most_tokens"),
    [(83, "true", 16_384, 32_768), (47, "true", 8192, 16_384), (36, "false", 4096, 8192)],
)
def test_sizes_and_fp8_follow_the_gpus_memory(qwen3_8b, tmp_path, log, gigabytes, in_fp8, least_tokens, most_tokens):
    card = f"+plan.cards.h100={{memory_gib:{gigabytes / 1.04},bandwidth_gb_s:1,bf16_tflops:1,fp8_tflops:1}}"
    train(f"target.name={qwen3_8b}", "dry_run=true", "slurm.gpus_per_node=1", f"output_dir={tmp_path}", card)
    shown = dict(re.findall(r"  (\S+)=(\S+), from", log.text))
    assert shown["target.fp8"] == in_fp8
    assert least_tokens <= int(shown["train.micro_batch_tokens"]) <= most_tokens
    peak = float(re.search(r"memory per device: ([\d.]+) GB", log.text)[1])
    assert peak < gigabytes


def test_the_sizes_change_no_gradient_and_a_users_own_stand(tiny_run, tmp_path, monkeypatch):
    settings = [setting for setting in [*tiny_run, *SHORT] if "micro_batch_tokens" not in setting]
    train(*settings)
    assert [stored(tmp_path / "run", key) for key in device.DEVICE_KEYS] == [8192, 16_384]
    monkeypatch.setitem(device._CHOICES, "cpu", [(8192, 16_384), (100, 64)])
    monkeypatch.setattr(Need, "surely_fits", False)
    train(*settings, "draft.chunk_rows=50", f"output_dir={tmp_path / 'tight'}")
    assert [stored(tmp_path / "tight", key) for key in device.DEVICE_KEYS] == [100, 50]
    assert column(tmp_path / "tight", "grad_norm") == pytest.approx(column(tmp_path / "run", "grad_norm"), rel=1e-5)
