"""The feature cache, the sharded target, and steps that are not finite."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from megatron_ext import api
from megatron_ext.monitoring.statistics import local
from tests.support import templates
from tests.support.drafts import relative_error
from tests.support.ranks import on_ranks
from tests.support.runs import column, draft_difference, rows, started, train, train_on_rank, wait_until
from tests.support.targets import conversations, load_target, save_target, write_lines

pytestmark = pytest.mark.slow


def cache(*overrides):
    return api.cache_features(api.load_config(overrides))


def cache_on_rank(_, overrides):
    return cache(*overrides)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_training_from_the_cache_loads_no_layers_and_gives_the_live_result(plain_run, tmp_path, log, family):
    settings = [*plain_run, f"target.name={save_target(tmp_path / 'target', family)}", "draft.chain_top_k=50"]
    train(*settings, f"output_dir={tmp_path / 'live'}")
    assert "Computing features live: each is used once" in log.text
    cache(*settings)
    log.clear()
    train(*settings)
    assert "Using the cached features" in log.text
    assert "Loading the layers" not in log.text
    assert column(tmp_path / "run", "loss") == column(tmp_path / "live", "loss")
    assert draft_difference(tmp_path / "run", tmp_path / "live") == 0


def test_a_stale_cache_is_never_used(plain_run, tiny_target, tmp_path):
    data, target = (
        write_lines(tmp_path / "data.jsonl", conversations(4)),
        shutil.copytree(tiny_target, tmp_path / "target"),
    )
    (tmp_path / "own.jinja").write_text(templates.LLAMA3)
    settings = [*plain_run, f"data.train={data}", f"target.name={target}"]
    changes = [
        "data.max_length=40",
        "draft.taps=[1,2,3]",
        f"data.chat_template={tmp_path / 'own.jinja'}",
        "target.dtype=float16",
    ]
    folders = [cache(*settings), *(cache(*settings, change) for change in changes)]
    assert cache(*settings, "optimizer.lr=1", "draft.vocab_size=9") == folders[0]
    before = data.stat()
    data.write_text(data.read_text().replace("red", "sea"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    folders.append(cache(*settings))
    save_target(target, seed=1)
    folders.append(cache(*settings))
    assert len(set(folders)) == 7


def test_a_cache_that_does_not_fit_is_refused_or_done_without(plain_run, monkeypatch, log):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(api.UserError, match=r"need 0\.98 MB.*features\.dir"):
        cache(*plain_run)
    train(*plain_run, "train.epochs=2", "train.exit_after_steps=1")
    assert "Computing features live: a cache needs 0.98 MB" in log.text


def test_a_preempted_cache_keeps_its_shards_and_other_ranks_finish_it(plain_run, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", conversations(301))
    settings = [*plain_run, f"data.train={data}", "features.shard_tokens=200"]
    with started("cache_features", settings, tmp_path) as (process,):
        wait_until(lambda: list(tmp_path.glob("run/features/*/shard-000002*")))
        process.send_signal(signal.SIGUSR1)
        assert process.wait(300) == 0
    cut_short, *kept = sorted(tmp_path.glob("run/features/*/shard-*"))
    os.truncate(cut_short, 1000)
    written = [path.stat().st_mtime_ns for path in kept]
    folder = on_ranks(2, cache_on_rank, [*settings, "target.shard=true"])[0]
    expected = sorted(cache(*settings, f"output_dir={tmp_path / 'unbroken'}").glob("shard-*"))
    assert [path.stat().st_mtime_ns for path in kept] == written
    assert len(kept) + 1 < len(expected)
    for path in expected:
        torch.testing.assert_close(load_file(folder / path.name), load_file(path), rtol=1e-3, atol=1e-3)


def sharded_read(world, folder):
    torch.manual_seed(world.rank)
    tokens = torch.randint(256, (10 + world.rank,))
    target = load_target(folder, [1, 2, 3], shards=2)
    layers = [parameter for name, parameter in target.model.named_parameters() if ".layers." in name]
    shares = []

    def note_share(*_):
        held = [parameter for name, parameter in target.model.named_parameters() if ".layers." in name]
        shares.append(sum(local(p).untyped_storage().nbytes() for p in held) / sum(4 * p.numel() for p in layers))

    note_share()
    target.model.model.layers[-1].mlp.register_forward_hook(note_share)
    found, expected = (model.read(tokens, [4, len(tokens) - 4]) for model in (target, load_target(folder, [1, 2, 3])))
    return max(shares), relative_error(found.aux_hidden_states, expected.aux_hidden_states)


def test_no_rank_holds_all_of_a_sharded_target(tiny_target, tmp_path):
    # Saved in bf16, so that what a rank holds is a copy of its own, and not a view of the mapped file.
    AutoModelForCausalLM.from_pretrained(tiny_target).bfloat16().save_pretrained(tmp_path)
    for share, error in on_ranks(2, sharded_read, tmp_path):
        assert share < 0.6
        assert error < 1e-5


@pytest.fixture
def poisoned(plain_run, tiny_target, tmp_path):
    """Settings with a target that gives NaN after a Z, and a maker of data with a Z on chosen lines."""
    target = shutil.copytree(tiny_target, tmp_path / "target")
    weights = {name: weight.clone() for name, weight in load_file(target / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][json.loads((target / "tokenizer.json").read_text())["model"]["vocab"]["Z"]] = (
        torch.nan
    )
    save_file(weights, target / "model.safetensors")

    def settings(lines):
        data = [{"prompt": "Z" if line in lines else "a", "completion": "b" * line} for line in range(1, 13)]
        return [*plain_run, f"target.name={target}", f"data.train={write_lines(tmp_path / 'data.jsonl', data)}"]

    return settings


@pytest.mark.parametrize("layout", ["ddp", "distributed_optimizer", "fsdp"])
def test_a_non_finite_step_is_skipped_on_all_ranks_and_counted(poisoned, tmp_path, layout):
    on_ranks(2, train_on_rank, [*poisoned({7}), f"parallel={layout}", "train.global_batch_size=3", "train.epochs=2"])
    found = rows(tmp_path / "run")
    skipped = [row["step"] for row in found if row["loss"] is None]
    assert len(skipped) == found[-1]["skipped_steps"] == 2
    assert all(found[step - 1]["param_norm"] == found[step - 2]["param_norm"] for step in skipped if step > 1)
    assert found[-1]["parameters"]["non_finite"] == 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_several_in_a_row_stop_the_run_and_name_the_conversations(poisoned, precision):
    settings = [*poisoned({4}), f"precision={precision}", "train.global_batch_size=12", "train.micro_batch_tokens=1"]
    with pytest.raises(api.UserError, match=r"5 steps in a row.*conversations: \S*data.jsonl, line 4\. Look"):
        train(*settings, "train.epochs=9")


def refusal_on_rank(_, overrides):
    with pytest.raises(api.UserError) as refusal:
        train(*overrides)
    return str(refusal.value)


def test_a_sharded_target_whose_states_depend_on_the_packing_is_refused(plain_run, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    target = save_target(tmp_path / "target", rope_parameters=rope)
    settings = [*plain_run, f"target.name={target}", "target.shard=true", "train.micro_batch_tokens=513"]
    assert all("Set train.micro_batch_tokens=512" in said for said in on_ranks(2, refusal_on_rank, settings))
