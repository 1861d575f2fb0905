"""Real vLLM as the target: started by the recipes, or already running. VLLM_PYTHON is its Python."""

import json
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from megatron_ext import api
from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.process import EngineProcess, Launch
from megatron_ext.serving.prompts import EnginePrompt
from megatron_ext.serving.states import StatesClient
from tests.support.logs import chat_calls
from tests.support.quick_vllm import quick_vllm_python
from tests.support.ranks import on_ranks
from tests.support.runs import column, started, train, train_on_rank, wait_until
from tests.support.targets import save_target, write_lines
from tests.support.templates import LLAMA3

pytestmark = pytest.mark.serving
WIDE = {"hidden_size": 128, "vocab_size": 268}  # vLLM's CPU attention has no heads under 32 wide.


python = pytest.fixture(scope="module")(quick_vllm_python)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("served"), **WIDE, initializer_range=0.06)


@pytest.fixture
def settings(plain_run, target):
    return [*plain_run, f"target.name={target}", "target.dtype=float32", "precision=fp32"]


@pytest.fixture(scope="module")
def server(python, target, tmp_path_factory):
    flags = [str(target), "--dtype=float32", "--enforce-eager", "--max-num-seqs=9", "--max_num_seqs", "24"]
    engine = EngineProcess(EngineConfig(python), Launch(flags, [2, 3, 4, 7]), tmp_path_factory.mktemp("log") / "log")
    try:
        engine.wait_until_ready(lambda: None)
        room = engine.room()
        assert (room.sequences, room.context) == (24, AutoConfig.from_pretrained(target).max_position_embeddings)
        assert room.cached_tokens > room.context
        yield engine.url
    finally:
        engine.stop()


def files_in_flight():
    return list(Path(tempfile.gettempdir()).glob("megatron-eagle-states-*/*"))


def test_a_servers_states_give_the_losses_and_acceptance_of_transformers(server, settings, tiny_data, tmp_path, log):
    settings = [*settings, f"data.eval={tiny_data[1]}", "eval.every=5"]
    expected = train(*settings, f"output_dir={tmp_path / 'local'}", "draft.taps=[2,3,4]").evaluation
    log.clear()
    found = train(*settings, f"features.server={server}/v1").evaluation
    assert "Loading the layers" not in log.text
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "run", key) == pytest.approx(column(tmp_path / "local", key), rel=1e-4)
    assert found["accepted_per_position"] == expected["accepted_per_position"]
    assert found["sample"] == expected["sample"]
    on_ranks(2, train_on_rank, [*settings, f"features.server={server}", f"output_dir={tmp_path / 'two'}"])
    assert column(tmp_path / "two", "loss") == pytest.approx(column(tmp_path / "local", "loss"), rel=1e-4)
    assert not files_in_flight()


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"seed": 1}, "predict . of its own 24 tokens"), ({"hidden_size": 64}, "gives 4 x 128 .* needs 4 .* width 64")],
)
def test_a_server_of_another_model_is_refused(server, settings, tmp_path, other, cause):
    target = save_target(tmp_path / "other", **WIDE | other)
    with pytest.raises(api.UserError, match=f"{cause}.*Serve the target with: --speculative-config"):
        train(*settings, f"target.name={target}", f"features.server={server}")
    assert not files_in_flight()


def test_a_shared_prefix_comes_from_vllms_prefix_cache_and_is_stored_once(server, settings, tmp_path):
    def hits():
        lines = httpx.get(f"{server}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:prefix_cache_hits_total"))

    settings = [*settings, f"data.train={write_lines(tmp_path / 'log.jsonl', chat_calls(4))}"]
    before = hits()
    served, local = (
        load_file(api.cache_features(api.load_config([*settings, *reader])) / "shard-000000.safetensors")
        for reader in ([f"features.server={server}"], [])
    )
    torch.testing.assert_close(served, local, rtol=1e-3, atol=1e-3)
    assert hits() - before >= 3 * 128


def test_a_server_with_another_number_of_taps_is_refused(server):
    with closing(StatesClient([server], 6, 128, 60, "")) as client, pytest.raises(api.UserError, match="needs 6"):
        list(client.read([EnginePrompt([1, 2, 3])]))


def test_a_request_that_asks_for_no_states_leaves_no_file(server):
    httpx.post(f"{server}/v1/completions", json={"prompt": [1, 2], "max_tokens": 4}, trust_env=False).raise_for_status()
    assert not files_in_flight()


def test_a_family_whose_states_vllm_lacks_is_refused_before_any_weights_are_read(python, settings, tmp_path):
    target = save_target(tmp_path / "target", "gemma2")
    (target / "model.safetensors").unlink()
    with pytest.raises(api.UserError, match=r"vLLM 0\.\d+.* can't give the hidden states of .*gemma2"):
        train(*settings, f"target.name={target}", f"engine.python={python}")


def engines_of(folder):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if {"serve", str(folder)} <= set(process.info["cmdline"] or [])]


def test_the_recipes_own_engine_answers_captures_and_evaluates(python, settings, tmp_path, log):
    target = save_target(tmp_path / "target", **WIDE, initializer_range=0.06)
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": f"{n} red fish"} for n in range(12)])
    settings = [*settings, f"target.name={target}", "data.train=null", f"generate.prompts={prompts}", "train.epochs=8"]
    settings += [f"data.eval={prompts}", "generate.max_new_tokens=40", "eval.every=null", "eval.seen=true"]
    local = train(*settings, f"output_dir={tmp_path / 'local'}", "features.capture=false")
    log.clear()
    served = train(*settings, f"engine.python={python}")
    assert "Loading the layers" not in log.text
    assert "Generation captured them all" in log.text
    assert not engines_of(target)
    assert column(tmp_path / "run", "loss")[:6] == pytest.approx(column(tmp_path / "local", "loss")[:6], rel=1e-4)
    shards = [load_file(next(tmp_path.glob(f"{run}/features/*/shard-*"))) for run in ("run", "local")]
    torch.testing.assert_close(*shards, rtol=1e-3, atol=1e-4)
    assert served.evaluation["acceptance_length"] == pytest.approx(local.evaluation["acceptance_length"], rel=0.01)

    timing = ["speedup.concurrencies=[1,12]", "speedup.chain_lengths=[3]", "speedup.waves=1", "speedup.repeats=2"]
    report = api.measure_speedup(api.load_config([*settings, f"engine.python={python}", *timing]))
    assert report == json.loads((tmp_path / "run" / "speedup.json").read_text())
    assert [(row["concurrency"], row["num_draft_tokens"]) for row in report["rows"]] == [
        (1, 0),
        (1, 3),
        (12, 0),
        (12, 3),
    ]
    plain, drafted = report["rows"][2:]
    assert drafted["same_text"]
    assert drafted["ratio"] == drafted["tokens_per_s"] / plain["tokens_per_s"]
    assert drafted["acceptance_length"] == pytest.approx(served.evaluation["acceptance_length"], rel=0.01)
    assert drafted["acceptance_length"] > 1.2
    assert "Measured in vLLM" in (served.draft / "README.md").read_text()


def test_the_states_of_a_target_with_windows_share_its_cache_group(python, settings, tmp_path):
    target = save_target(tmp_path / "target", "olmo3", **WIDE, sliding_window=16, pad_token_id=None)
    settings = [*settings, f"target.name={target}"]
    settings += ["train.max_steps=2", "features.cache=always"]
    train(*settings, f"output_dir={tmp_path / 'local'}")
    train(*settings, f"engine.python={python}")
    assert "Hybrid KV cache manager is disabled" in (tmp_path / "run" / "engines" / "rank-0.log").read_text()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "local", "loss"), rel=1e-4)


def test_a_killed_recipe_takes_its_engine_along(python, settings, tmp_path):
    target = save_target(tmp_path / "target", **WIDE)
    with started("cache_features", [*settings, f"target.name={target}", f"engine.python={python}"], tmp_path) as (
        recipe,
    ):
        wait_until(lambda: len(engines_of(target)) == 2, pause=0.2)  # vLLM, and its keeper.
        recipe.send_signal(signal.SIGKILL)
        wait_until(lambda: not engines_of(target), seconds=60, pause=0.2)


def test_the_70b_experiment_on_two_ranks_that_share_a_tensor_parallel_engine(python, settings, tiny_data, tmp_path):
    target = save_target(tmp_path / "target", template=LLAMA3, **WIDE, initializer_range=0.06)
    settings = [*settings, "experiment=llama33_70b_vllm", f"target.name={target}", f"data.eval={tiny_data[1]}"]
    train(*settings, "engine.python=null", f"output_dir={tmp_path / 'local'}")
    on_ranks(2, train_on_rank, [*settings, f"engine.python={python}", "engine.tensor_parallel=2"])
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "local", "loss"), rel=1e-4)
    assert [path.name for path in (tmp_path / "run" / "engines").iterdir()] == ["rank-0.log"]
    assert "tensor_parallel_size=2" in (tmp_path / "run" / "engines" / "rank-0.log").read_text()
    assert not engines_of(target)
