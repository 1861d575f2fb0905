"""`megatron-eagle serve` with real vLLM on loopback, as a user starts it. VLLM_PYTHON is vLLM's Python."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.runs import ENVIRONMENT

MODEL = "served"
TINY = ["--dtype=float32", "--enforce-eager", f"--served-model-name={MODEL}"]
QUICK = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1"}


@dataclass
class LiveServer:
    process: subprocess.Popen
    url: str
    log: Path
    client: httpx.Client

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def post(self, path, headers=None, **body):
        return self.client.post(path, json={"model": MODEL, **body}, headers=headers).raise_for_status()

    def wait_until(self, condition, timeout_s=600):
        """Returns the condition's first true value."""
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-6000:]
            time.sleep(0.1)
        return value

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.client.get("/health").is_success


@contextmanager
def served(target, home, *overrides, args=(), environment=None):
    """Yields the server once it is healthy. `args` are further flags for vLLM."""
    assert os.environ.get("VLLM_PYTHON"), "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    with socket.socket() as reservation:  # It doesn't listen, so vLLM can bind the port, and nobody else is given it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        flags = ",".join(f"'{flag}'" for flag in [*TINY, f"--port={port}", *args])
        command = [sys.executable, "-m", "megatron_ext.recipes.serve", f"target.name={target}", f"output_dir={home}"]
        command += [f"engine.python={os.environ['VLLM_PYTHON']}", f"engine.args=[{flags}]", *overrides]
        log, url = Path(home).with_name(f"serve-{port}.log"), f"http://127.0.0.1:{port}"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output, httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            variables = ENVIRONMENT | QUICK | (environment or {})
            process = subprocess.Popen(command, stdout=output, stderr=output, env=variables, process_group=0)
            try:
                server = LiveServer(process, url, log, client)
                server.wait_until(server.is_healthy)
                yield server
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def logged_calls(home):
    """Returns the whole records of a home's call log, oldest first."""
    lines = (line for path in sorted(Path(home).glob("logs/*")) for line in path.read_bytes().split(b"\n")[:-1])
    return list(map(json.loads, lines))
