"""Captured features, and servers and engines that fail. test_engine.py has the real vLLM."""

import json
import socket
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks.gauges import LiveBytes
from megatron_ext import api
from megatron_ext.errors import UserError
from megatron_ext.evaluation.speedup import describe_speedup, recommend
from megatron_ext.features.remote import RemoteTarget
from megatron_ext.run.drafts import draft_digest
from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.process import EngineProcess, Launch
from megatron_ext.serving.prompts import EnginePrompt
from megatron_ext.serving.states import StatesClient
from megatron_ext.training.checkpoint import Checkpoints
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, column, draft_difference, train, wait_until
from tests.support.states_server import failing_server, stand_in_python
from tests.support.targets import save_target, write_lines

pytestmark = pytest.mark.slow


def failure_on_rank(_, overrides):
    with pytest.raises(UserError) as failure:
        train(*overrides)
    return str(failure.value)


@pytest.fixture(scope="module")
def unbroken(plain_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(*plain_settings, f"output_dir={folder}", "draft.taps=[2,3,4]")  # A run beside a server has these.
    return folder


def test_a_server_that_dies_costs_no_finished_step(plain_run, tiny_target, unbroken, tmp_path):
    # The checks take 2 requests, each rank's sample 23, and a step 5.
    with failing_server(tiny_target, tmp_path / "states", "dies", after=2 + 46 + 18) as url:
        errors = on_ranks(2, failure_on_rank, [*plain_run, f"features.server={url}"])
    assert all(f"{url} gave no hidden states" in error for error in errors)
    assert (
        0
        < Checkpoints(tmp_path / "run" / "checkpoints").newest().manifest["step"]
        == column(tmp_path / "run", "step")[-1]
        < 5
    )
    train(*plain_run)
    assert draft_difference(tmp_path / "run", unbroken) < 1e-3
    assert not list((tmp_path / "states").iterdir())


def test_one_that_hangs_is_left_to_the_others(plain_run, tiny_target, unbroken, tmp_path, log):
    with (
        failing_server(tiny_target, tmp_path / "states", "hangs", after=15) as first,
        failing_server(tiny_target, tmp_path / "states", None, after=0) as second,
    ):
        train(*plain_run, f"features.server=['{first}','{second}']", "features.timeout_s=8")
    assert f"{first} gave no hidden states: it never finished writing" in log.text
    assert column(tmp_path / "run", "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-5)
    assert not list((tmp_path / "states").iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"), [("other tokens", "tokens than it was sent"), ("other file", "not this request's")]
)
def test_a_server_that_answers_amiss_is_refused(plain_run, tiny_target, tmp_path, fault, cause):
    (tmp_path / "notes.txt").touch()
    with failing_server(tiny_target, tmp_path, fault, after=0) as url, pytest.raises(UserError, match=cause):
        train(*plain_run, f"features.server={url}")
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (f"engine.python={sys.executable}", r"engine\.python=.* it has no vLLM installed"),
        ("engine.python=nowhere/python", r"engine\.python=nowhere/python .* program"),
        ("engine.args=['--hos=0.0.0.0']", "--hos, which the recipes set"),
    ],
    ids=["no vLLM", "no Python", "another host"],
)
def test_an_engine_that_cannot_start_is_named(plain_run, setting, cause):
    with pytest.raises(UserError, match=cause):
        train(*plain_run, setting)


@pytest.mark.parametrize(
    ("version", "cause"),
    [("0.31.2+cu130", r"vLLM 0\.31\.2\+cu130, and 0\.32 or later"), ("0.99", r"vLLM 0\.99 lacks what the connector")],
)
def test_a_version_that_the_connector_cannot_work_with_is_refused_before_any_weights_are_read(
    plain_run, tmp_path, monkeypatch, version, cause
):
    (package := tmp_path / "vllm-0.dist-info").mkdir()
    (package / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    (package / "entry_points.txt").write_text("[console_scripts]\nvllm = vllm:main\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    target = save_target(tmp_path / "target")
    (target / "model.safetensors").unlink()
    with pytest.raises(UserError, match=cause) as refusal:
        train(*plain_run, f"target.name={target}", f"engine.python={sys.executable}")
    assert "\n" not in str(refusal.value)


def test_an_engines_warning_is_not_taken_for_the_cause_of_its_end(plain_run, tmp_path):
    python = stand_in_python(tmp_path, 'echo "(pid=1) WARNING it may cause OSError: this"; echo "ValueError: that"')
    with pytest.raises(UserError, match="startup: ValueError: that"):
        train(*plain_run, f"engine.python={python}")


def test_an_engine_is_started_with_limits_that_follow_the_run_and_finds_its_own_tools(plain_run, tmp_path):
    python = stand_in_python(tmp_path, 'echo "${PATH%%:*} $*"')
    with pytest.raises(UserError, match=r"vLLM .* startup"):
        train(*plain_run, f"engine.python={python}", "data.max_length=200", "generate.max_new_tokens=50")
    log = tmp_path / "run" / "engines" / "rank-0.log"
    tools, _, command, *flags = log.read_text().split()
    assert (tools, command) == (str(tmp_path), "serve")
    assert {"--max-model-len=250", "--max-num-seqs=16"} <= set(flags)
    assert log.stat().st_mode & 0o777 == 0o600


def test_an_engine_keeps_its_port_until_it_stops_and_stopping_waits_for_its_workers(tmp_path):
    worker = "import os, signal; signal.signal(15, signal.SIG_IGN); held = b'x' * (1 << 29); print(os.getpid()); "
    python = stand_in_python(tmp_path, f'{sys.executable} -uc "{worker} signal.pause()" & wait')
    engine = EngineProcess(EngineConfig(str(python)), Launch([]), log := tmp_path / "log")
    try:
        wait_until(lambda: log.read_text().endswith("\n"))
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", int(engine.url.rpartition(":")[2])))
    finally:
        engine.stop()
    assert not psutil.pid_exists(int(log.read_text()))


def test_the_host_copies_a_servers_states_once(tiny_target, tmp_path):
    conversations = list(map(EnginePrompt, [[5, 6, 7], [8], [9, 10]]))
    frozen = SimpleNamespace(embedding=torch.zeros(1, AutoConfig.from_pretrained(tiny_target).hidden_size))
    with (
        failing_server(tiny_target, tmp_path, None, after=0) as url,
        closing(StatesClient([url], 4, frozen.embedding.shape[1], 60, "")) as client,
    ):
        parts = list(client.read(conversations))
        assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == len(parts)  # None was copied.
        with LiveBytes() as live:
            found = RemoteTarget(SimpleNamespace(read=lambda _: parts), frozen, 3).read_packed(conversations)
    expected = torch.cat(parts)
    assert live.peak == expected.nbytes
    assert torch.equal(torch.cat([found.aux_hidden_states, found.final], 1), expected.flatten(1))
    last_is_a_tap = RemoteTarget(SimpleNamespace(read=lambda _: parts), frozen, 4).read_packed(conversations)
    assert torch.equal(last_is_a_tap.aux_hidden_states, expected.flatten(1))
    assert torch.equal(last_is_a_tap.final, found.final)


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("sampling", ["temperature=0", "temperature=1", "repetition_penalty=3"])
def test_captured_features_are_those_of_a_second_pass(plain_run, tmp_path, log, lost, sampling):
    turns = [["red"], ["red"], ["one", "two"], ["sea " * 12], ["blue fish"]]
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"turns": one} for one in turns])
    settings = [*plain_run, "data.train=null", f"generate.prompts={prompts}", "generate.max_new_tokens=20"]
    settings += ["data.max_length=80", "features.cache=always", "features.shard_tokens=100", f"generate.{sampling}"]
    api.generate(api.load_config(settings))
    for path in sorted(tmp_path.glob("run/features/captured-*/*"))[:lost]:
        path.unlink()
    log.clear()
    found = api.cache_features(api.load_config(settings))
    assert ("Loading the layers" in log.text) == bool(lost)
    assert list(found.parent.iterdir()) == [found]
    expected = api.cache_features(api.load_config([*settings, "features.capture=false", f"output_dir={tmp_path}"]))
    assert found.name == expected.name
    for path in expected.glob("shard-*"):
        torch.testing.assert_close(load_file(found / path.name), load_file(path), rtol=1e-3, atol=1e-3)


def test_only_a_gain_beyond_the_spread_is_recommended():
    def row(concurrency, count, low, high):
        rates = {"tokens_per_s": (low + high) / 2, "tokens_per_s_range": [low, high], "ratio": 1.0}
        sizes = {"concurrency": concurrency, "num_draft_tokens": count, "prompts": 4, "same_answers": 4}
        return rates | sizes | {"acceptance_length": 2.0}

    rows = [row(1, 0, 9, 11), row(1, 1, 12, 13), row(1, 3, 14, 15), row(8, 0, 40, 50), row(8, 3, 49, 60)]
    assert [choice["num_draft_tokens"] for choice in recommend(rows)] == [3, None]
    text = describe_speedup({"device": "CPU", "repeats": 3, "rows": rows, "recommended": recommend(rows)})
    assert "at 8 at a time: no chain gains beyond the spread; serve no draft" in text


def test_a_stored_speed_up_is_still_quoted_and_plotted(plain_run, tmp_path):
    draft = train(*plain_run, "train.max_steps=1").draft
    stored = json.loads((ROOT / "tests" / "stored" / "speedup-v1.json").read_text())
    (tmp_path / "run" / "speedup.json").write_text(json.dumps(stored | {"draft_digest": draft_digest(draft)}))
    train(*plain_run, "train.max_steps=1")
    assert f"{stored['rows'][1]['ratio']:.2f}" in (draft / "README.md").read_text()
    assert "vLLM" in (tmp_path / "run" / "report.html").read_text()
