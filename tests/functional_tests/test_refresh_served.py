"""Real vLLM serves a home's `current`. VLLM_PYTHON is its Python."""

import os

import pytest

from megatron_ext import api
from megatron_ext.serving.clock import Request, time_answers
from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.process import EngineProcess, Launch
from megatron_ext.serving.prompts import EnginePrompt
from tests.support.runs import evaluate
from tests.support.targets import write_lines
from tests.support.weeks import ANSWER_TOKENS, Site, calls, predictable_target

pytestmark = pytest.mark.serving


@pytest.fixture
def python(monkeypatch):
    assert os.environ.get("VLLM_PYTHON"), "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    return os.environ["VLLM_PYTHON"]


def test_vllm_serves_current_before_and_after_a_promotion_and_a_restart(python, tmp_path):
    site = Site(tmp_path, predictable_target(tmp_path / "target", hidden_size=128, initializer_range=0.02))
    unseen = calls(site.target, 9, count=12)
    prompts = f"data.eval={write_lines(tmp_path / 'unseen.jsonl', unseen)}"
    greedy = {"max_tokens": ANSWER_TOKENS, "temperature": 0}
    requests = [Request(EnginePrompt(row["response"]["prompt_token_ids"]), greedy) for row in unseen]
    speculation = {"method": "eagle3", "model": str(site.home / "current"), "num_speculative_tokens": 3}
    flags = [str(site.target), "--dtype=float32", "--enforce-eager"]

    def acceptance(url):
        timing = time_answers(url, requests, 4, 300)
        assert timing.answers == [row["response"]["choices"][0]["token_ids"] for row in unseen]
        return 1 + timing.accepted / timing.rounds

    site.log(1)
    assert site.refresh("train.max_steps=6")["served"] == 1
    first = evaluate(*site.settings, prompts)["acceptance_length"]
    engine = EngineProcess(EngineConfig(python), Launch(flags, speculation=speculation), tmp_path / "engine.log")
    try:
        engine.wait_until_ready(lambda: None)
        assert acceptance(engine.url) == pytest.approx(first, rel=0.01)
        site.log(2)
        assert site.refresh("refresh.keep=1")["served"] == 2
        assert acceptance(engine.url) == pytest.approx(first, rel=0.01)
    finally:
        engine.stop()

    # measure_speedup starts vLLM anew, on the same link.
    second = evaluate(*site.settings, prompts)["acceptance_length"]
    sampled = calls(site.target, 8, count=1, temperature=0.7)
    sampled_logs = f"data.eval={write_lines(tmp_path / 'sampled.jsonl', [*unseen, *sampled])}"
    warm_up = calls(site.target, 8, count=1)
    logs = f"data.eval={write_lines(tmp_path / 'logged.jsonl', [*unseen, *warm_up])}"
    timing = ["speedup.concurrencies=[4]", "speedup.chain_lengths=[3]", "speedup.waves=3", "speedup.repeats=1"]
    settings = [*site.settings, logs, f"engine.python={python}", "speedup.as_logged=true", *timing]
    with pytest.raises(api.UserError, match=r"at temperature 0\.7, and with a draft vLLM's CPU build"):
        api.measure_speedup(api.load_config([*settings, sampled_logs]))
    report = api.measure_speedup(api.load_config(settings))
    assert (report["draft"], report["temperatures"], report["rows"][1]["same_text"]) == ("current", [0], True)
    assert report["rows"][1]["acceptance_length"] == pytest.approx(second, rel=0.01)
    assert second > 1.1 * first
    assert "enable_prefix_caching=True" in (site.home / "engines" / "rank-0.log").read_text()


def test_with_vllm_as_the_target_the_gate_finds_what_it_does_with_transformers(python, tmp_path):
    target = predictable_target(tmp_path / "target", hidden_size=128, initializer_range=0.02)
    own, served = Site(tmp_path / "own", target), Site(tmp_path / "served", target)
    for site in (own, served):
        site.log(1)
    expected, found = own.refresh("train.max_steps=6"), served.refresh("train.max_steps=6", f"engine.python={python}")
    assert (found["outcome"], found["new"]["ngram"]) == ("promoted", expected["new"]["ngram"])
    assert found["new"]["candidate"] == pytest.approx(expected["new"]["candidate"], rel=0.03)
