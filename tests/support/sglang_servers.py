"""Real SGLang servers, on loopback. SGLANG_PYTHON is the Python of the environment that `make test-sglang` builds."""

import json
import os
import re
import shlex
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.support.runs import ROOT


class Served(NamedTuple):
    texts: list[list[int]]
    """The tokens before each proposal."""
    proposals: list[list[int]]
    acceptance_length: float
    """By SGLang's own counters."""


def cards_arguments(target, draft):
    """The card's line, with the paths that it leaves to the user, and the same number of draft tokens at any load."""
    (line,) = re.findall(r"python -m sglang\.launch_server (.*)", (draft / "README.md").read_text())
    line = line.partition(" --speculative-adaptive ")[0]
    paths = {"/path/to/target": str(target), "/path/to/draft": str(draft)}
    return [paths.get(word, word) for word in shlex.split(line)]


class Launcher:
    """Starts one server at a time."""

    def __init__(self, folder: Path):
        python = os.environ.get("SGLANG_PYTHON")
        assert python, "Set SGLANG_PYTHON, or run make test-sglang."
        self._log, self._noted = folder / "log", folder / "proposals.jsonl"
        script = ROOT / "tests" / "support" / "sglang_launcher.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([python, "-P", str(script)], **pipes)  # Its neighbours would shadow packages.

    def close(self):
        self._process.communicate(timeout=600)

    @contextmanager
    def server(self, arguments, mend_window=False):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for path in (self._log, self._noted):
            path.write_text("")
        job = {"arguments": [*arguments, "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]}
        job |= {"log": str(self._log), "proposals": str(self._noted), "mend_window": mend_window}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        try:
            assert self._process.stdout.readline() == "true\n", "SGLang did not start."
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
                yield client
        except BaseException:
            print(self._log.read_text()[-5000:])
            raise
        finally:
            print("stop", file=self._process.stdin, flush=True)

    def speculate(self, target, draft, prompts, new_tokens, **options):
        """Serves the draft by its card's line, and answers the prompts greedily."""
        names = [f"prompt-{number}" for number in range(len(prompts))]
        sampling = {"temperature": 0, "max_new_tokens": new_tokens}
        with self.server(cards_arguments(target, draft), **options) as client:
            request = {"input_ids": prompts, "rid": names, "sampling_params": sampling}
            answers = client.post("/generate", json=request).raise_for_status().json()
        whole = {name: prompt + one["output_ids"] for name, prompt, one in zip(names, prompts, answers, strict=True)}
        chains = [json.loads(line) for line in self._noted.read_text().splitlines()]
        assert all(whole[name][place] == chain[0] for name, place, chain in chains)
        rounds, accepted = (
            sum(answer["meta_info"].get(counter, 0) for answer in answers)
            for counter in ("spec_verify_ct", "spec_num_correct_drafts")
        )
        texts = [whole[name][: place + 1] for name, place, _ in chains]
        return Served(texts, [chain[1:] for _, _, chain in chains], 1 + accepted / rounds)
