"""Starts vLLM's server on loopback, and stops it."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from megatron_ext.errors import UserError, require
from megatron_ext.serving.config import EngineConfig

MODEL_NAME = "target"
"""What our engines call their model."""
_HERE = Path(__file__).parent
# Those that would make vLLM join our ranks' rendezvous, that its connectors refuse, or that lock us out of it.
_WITHHELD = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PYTORCH_(CUDA_)?ALLOC_CONF|VLLM_API_KEY"
)
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@dataclass(frozen=True)
class Launch:
    """What one engine is to serve."""

    flags: Sequence[str]
    """vLLM's, for the model and the memory."""
    state_layers: Sequence[int] = ()
    """With these, it can give the inputs of those layers for every token."""
    speculation: Mapping[str, Any] | None = None
    """Or else it can serve a draft."""
    gpus: Sequence[str] = ()
    """As in CUDA_VISIBLE_DEVICES. With none, it sees what we see."""


class EngineProcess:
    """A vLLM server, which ends with `stop` or with this process."""

    def __init__(self, config: EngineConfig, launch: Launch, log: Path) -> None:
        python = shutil.which(Path(str(config.python)).expanduser())
        require(python, f"engine.python={config.python} is no program. Name the Python of an install of vLLM.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._log, self._config = f"http://127.0.0.1:{port}", log, config
        scratch = tempfile.mkdtemp(prefix="megatron-eagle-states-")
        command = [str(python), "-m", "vllm.entrypoints.openai.api_server", *launch.flags]
        command += [f"--tensor-parallel-size={config.tensor_parallel}", *config.args, *_speculation(launch, scratch)]
        command += ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={MODEL_NAME}"]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", _HERE / "keeper.py", scratch, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=_environment(launch),
                start_new_session=True,
            )

    def wait_until_ready(self, poll: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._config.start_timeout_s
        while not self._is_healthy():
            if self._keeper.poll() is not None:
                raise UserError(
                    f"vLLM ended as it started: {self._last_error()} See {self._log}, and check engine.python and "
                    "engine.args."
                )
            require(
                time.monotonic() < deadline,
                f"vLLM was not ready after engine.start_timeout_s={self._config.start_timeout_s:g}. See {self._log}.",
            )
            poll()
            time.sleep(0.5)

    def stop(self) -> None:
        self._keeper.communicate(b"\n")  # A forked worker may hold the pipe open, so closing it isn't enough.

    def _is_healthy(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health", timeout=5, trust_env=False).is_success
        except httpx.TransportError:
            return False

    def _last_error(self) -> str:
        """The first error is the cause. The later ones only say that a child process failed."""
        with self._log.open(errors="replace") as log:
            log.seek(self._log_start)
            text = log.read()
        errors = re.findall(r"\b(?:\w+Error|error): .*", text) or text.splitlines()[-1:] or ["it printed nothing."]
        return errors[0][:500]


def states_flags(layers: Sequence[int], folder: str, connector: Mapping[str, str] | None = None) -> list[str]:
    """The flags with which vLLM writes the inputs of `layers` into `folder`."""
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}},
    }
    transfer = {
        **(connector or {"kv_connector": "ExampleHiddenStatesConnector"}),
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    return ["--speculative-config", json.dumps(extraction), "--kv-transfer-config", json.dumps(transfer)]


def _speculation(launch: Launch, scratch: str) -> list[str]:
    if launch.state_layers:
        ours = {"kv_connector": "HiddenStatesConnector", "kv_connector_module_path": "megatron_eagle_connector"}
        return states_flags(launch.state_layers, scratch, ours)
    return ["--speculative-config", json.dumps(launch.speculation)] if launch.speculation else []


def _environment(launch: Launch) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    path = os.pathsep.join(filter(None, [str(_HERE / "plugin"), os.environ.get("PYTHONPATH")]))
    gpus = {"CUDA_VISIBLE_DEVICES": ",".join(launch.gpus)} if launch.gpus else {}
    return _DEFAULTS | inherited | _LOOPBACK | gpus | {"PYTHONPATH": path}
