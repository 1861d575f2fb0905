"""Runs the commands of docs/guide.md in order, with the real vLLM and a tiny model in place of the named one."""

import json
import os
import random
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.live import logged_calls, served
from tests.support.runs import ROOT, recipe
from tests.support.weeks import ANSWER_TOKENS, SMALL, WELL_TRAINED, predictable_target

pytestmark = pytest.mark.serving
PAGE = (ROOT / "docs" / "guide.md").read_text()
(MODEL,) = set(re.findall(r"target\.name=(\S+)", PAGE))
TINY = ["eval.max_new_tokens=4", "parallel.device=cpu", "train.max_steps=1", "draft.attention_init=random"]
"""The first draft is weak, so that the refresh is sure to beat it."""


def send_traffic(server, home, count):
    def ask(number):
        messages = [{"role": "user", "content": "".join(random.Random(number).choices("abcdefgh ", k=12))}]
        server.post("/v1/chat/completions", messages=messages, max_tokens=ANSWER_TOKENS, temperature=0)

    earlier = len(logged_calls(home))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(earlier, earlier + count)))
    server.wait_until(lambda: len(logged_calls(home)) == earlier + count)


def test_the_guide_goes_from_traffic_to_a_served_and_refreshed_draft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    predictable_target(tmp_path / MODEL, hidden_size=128, head_dim=32, vocab_size=268)
    home, printed, server = tmp_path / "outputs" / "home", [], None
    blocks = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
    with ExitStack() as stack:
        for line in (line for block in blocks for line in block.replace("\\\n", "").splitlines()):
            program, command, *words = shlex.split(line)
            if command == "serve":
                stack.close()
                words = [word.replace("vllm-env/bin/python", os.environ["VLLM_PYTHON"]) for word in words]
                server = stack.enter_context(served(MODEL, home, *words))
                send_traffic(server, home, 100 if printed else 200)
            elif program == "megatron-eagle":
                printed.append(recipe(command, *words, *([*SMALL, WELL_TRAINED] if command == "refresh" else TINY)))
            else:
                asked = line.replace("http://127.0.0.1:8000", f"--noproxy '*' {server.url}")
                printed.append(subprocess.run(asked, shell=True, check=True, capture_output=True, text=True).stdout)
        server.wait_until(lambda: re.search(r"megatron_eagle:draft_version\S* 2", server.client.get("/metrics").text))
    _, _, planned, trained, answer, metrics, *_ = printed
    assert "[[" in (tmp_path / "outputs" / "mine" / "data_sample.txt").read_text()
    assert "memory per device" in planned
    assert "cceptance length" in trained
    assert json.loads(answer)["usage"]["completion_tokens"] > 1
    assert float(re.search(r"spec_decode_num_drafts_total\S* (\S+)", metrics)[1]) > 0
    assert (home / "current").readlink().parts == ("versions", "0002", "draft")
