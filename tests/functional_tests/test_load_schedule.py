"""The card's lines, in the real engines: they draft fewer tokens as the load rises, and then none."""

import re
import shlex
import subprocess
from contextlib import closing

import httpx
import pytest

from megatron_ext.publishing.advice import Advice, Gain
from megatron_ext.publishing.card import ModelCard
from megatron_ext.run.folder import RunFolder
from megatron_ext.run.record import newest_record
from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.process import EngineProcess, Launch
from tests.support.quick_vllm import quick_vllm_python
from tests.support.runs import train
from tests.support.sglang_servers import Launcher
from tests.support.weeks import predictable_target

ADVICE = Advice(tuple(Gain(load, count, 1.5, "estimated", "") for load, count in [(1, 3), (4, 1), (8, None)]), 1)
PROMPT, TOKENS = [5, 6, 7, 8], 64
python = pytest.fixture(quick_vllm_python, name="python")


def lines_for(method, tiny_run, tmp_path):
    target = predictable_target(tmp_path / "target", hidden_size=128, head_dim=32)
    draft = train(*tiny_run, f"target.name={target}", f"draft={method}", "train.max_steps=1").draft
    record = newest_record(RunFolder(draft.parent))
    card = ModelCard(record.drafting_method, record.draft_spec, record.served, "", 3, advice=ADVICE)
    return [line.replace("/path/to/target", str(target)) for line in card.serving(str(draft))]


@pytest.mark.serving
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_vllm_follows_the_schedule(python, method, tiny_run, tmp_path):
    flags = shlex.split(lines_for(method, tiny_run, tmp_path)[0])[2:]
    launch = Launch([*flags, "--dtype=float32", "--enforce-eager"])
    engine = EngineProcess(EngineConfig(python), launch, tmp_path / "vllm.log")

    def counters(client):
        page = client.get("/metrics").text
        patterns = (rf"^vllm:spec_decode_num_{name}_total\S* (\S+)$" for name in ("drafts", "draft_tokens"))
        return [float(re.search(pattern, page, re.MULTILINE)[1]) for pattern in patterns]

    def serve(client, requests):
        asked = {"prompt": [PROMPT] * requests, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        before, reply = counters(client), client.post("/v1/completions", json=asked | {"return_token_ids": True})
        answers = {tuple(choice["token_ids"]) for choice in reply.raise_for_status().json()["choices"]}
        return answers, *(now - then for now, then in zip(counters(client), before, strict=True))

    try:
        engine.wait_until_ready(lambda: None)
        with httpx.Client(base_url=engine.url, timeout=600, trust_env=False) as client:
            alone, busy, full, alone_again = (serve(client, requests) for requests in (1, 4, 16, 1))
    finally:
        engine.stop()
    assert alone[0] == busy[0] == full[0]
    assert alone == alone_again
    assert (alone[2] / alone[1], round(busy[2] / busy[1])) == (3, 1)
    assert full[1] < busy[1]  # It drafts only while the batch fills and empties.


@pytest.mark.sglang
def test_sglang_follows_the_schedule(tiny_run, tmp_path):
    writing, _, command = lines_for("eagle3", tiny_run, tmp_path)[1].partition(" && ")
    subprocess.run(writing, shell=True, check=True, cwd=tmp_path)
    *flags, file = shlex.split(command)[3:]

    def serve(client, requests):
        sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
        reply = client.post("/generate", json={"input_ids": [PROMPT] * requests, "sampling_params": sampling})
        return {tuple(answer["output_ids"]) for answer in reply.raise_for_status().json()}

    with closing(Launcher(tmp_path)) as launcher, launcher.server([*flags, str(tmp_path / file)]) as client:
        assert serve(client, 1) == serve(client, 4) == serve(client, 16)
    switches = re.findall(r"Switch adaptive runtime state: steps \d+ -> (\d+)", (tmp_path / "log").read_text())
    assert {"1", "0"} <= set(switches)
