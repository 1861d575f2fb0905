"""Runs the commands of docs/guide.md in order, with the real vLLM and a tiny model in place of the named one."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.process import EngineProcess, Launch
from tests.support.runs import ROOT, recipe
from tests.support.targets import write_lines
from tests.support.weeks import SMALL, predictable_target
from tests.support.weeks import calls as served_calls

pytestmark = pytest.mark.serving
PAGE = (ROOT / "docs" / "guide.md").read_text()
TINY = ["eval.max_new_tokens=4", "parallel.device=cpu", "train.max_steps=4"]


def test_the_guide_goes_from_logs_to_a_served_and_refreshed_draft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    (model,) = set(re.findall(r"target\.name=(\S+)", PAGE))
    target = predictable_target(tmp_path / model, hidden_size=128, head_dim=32, vocab_size=268)
    (call,) = re.findall(r"```json\n(.*)\n```", PAGE)
    calls = [json.loads(call.replace("Name a fish.", f"Name fish {number}.")) for number in range(8)]
    (tmp_path / "logs").mkdir()
    write_lines(tmp_path / "logs" / "monday.jsonl", calls[:6])
    write_lines(tmp_path / "later.jsonl", calls[5:])
    blocks = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
    printed, url = [], None
    with ExitStack() as stack:
        for line in (line for block in blocks for line in block.replace("\\\n", "").splitlines()):
            program, command, *words = shlex.split(line)
            if command == "refresh":
                stack.close()  # Stopping vLLM gives its cores back.
                write_lines(tmp_path / "logs" / "tuesday.jsonl", served_calls(target, week=1))
                printed.append(recipe(command, *words, *SMALL))
            elif program == "megatron-eagle":
                printed.append(recipe(command, *words, *TINY))
            elif program == "vllm":
                launch = Launch([*words, "--dtype=float32", "--enforce-eager"])
                engine = EngineProcess(EngineConfig(os.environ["VLLM_PYTHON"]), launch, tmp_path / "vllm.log")
                stack.callback(engine.stop)
                engine.wait_until_ready(lambda: None)
                url = engine.url
            else:
                assert (program, bool(url)) == ("curl", True)
                asked = line.replace("http://127.0.0.1:8000", f"--noproxy '*' {url}")
                printed.append(subprocess.run(asked, shell=True, check=True, capture_output=True, text=True).stdout)
    prepared, planned, trained, answer, metrics, _ = printed
    assert "[[A carp.<|im_end|>]]" in prepared
    assert "memory per device" in planned
    assert "Left out 1 prompts" in trained
    assert json.loads(answer)["usage"]["completion_tokens"] > 1
    assert float(re.search(r"spec_decode_num_drafts_total\S* (\S+)", metrics)[1]) > 0
    assert (tmp_path / "outputs" / "home" / "current").readlink().parts == ("versions", "0002", "draft")
