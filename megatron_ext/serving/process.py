"""Asks an install of vLLM what it can do, starts its server on loopback, and stops it."""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.errors import UserError, require
from megatron_ext.serving.config import EngineConfig
from megatron_ext.serving.http import RequestFailed, Server

MODEL_NAME = "target"
"""What our engines call their model."""
_HERE = Path(__file__).parent
_VLLM = _HERE / "plugin" / "megatron_eagle_vllm.py"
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
    """Those of `vllm serve`: the model's folder first."""
    state_layers: Sequence[int] = ()
    """With these, it can give the inputs of those layers for every token."""
    speculation: Mapping[str, Any] | None = None
    """Or else it can serve a draft."""
    gpus: Sequence[str] = ()
    """As in CUDA_VISIBLE_DEVICES. With none, it sees what we see."""
    cores: Collection[int] = ()
    """With none, it has ours."""


@dataclass(frozen=True)
class Abilities:
    """What an install of vLLM says that it can do with one target."""

    version: str
    gives_states: bool
    context: int
    """The longest sequence that the model, or `engine.args`, allows."""


@dataclass(frozen=True)
class Room:
    """What a running engine can hold."""

    context: int
    """Tokens of one sequence."""
    sequences: int
    cached_tokens: int | None
    """Of all sequences together. With --disable-log-stats it doesn't say."""


def ask_abilities(config: EngineConfig, flags: Sequence[str]) -> Abilities:
    """Takes as long as importing vLLM, and loads no weights."""
    python = _python(config)
    command = [python, str(_VLLM), "describe", *flags, *config.args]
    try:
        done = subprocess.run(
            command,
            env=_environment(python),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=config.start_timeout_s,
            check=False,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"vLLM was not imported after engine.start_timeout_s={config.start_timeout_s:g}.") from None
    if described := re.search(r"^described (.*)", done.stdout, re.MULTILINE):
        return Abilities(**json.loads(described[1]))
    cause = _first_error(done.stderr).removeprefix("error: ")
    raise UserError(f"engine.python={config.python} can't run the target: {cause} Check it and engine.args.")


class EngineProcess:
    """A vLLM server, which ends with `stop` or with this process."""

    def __init__(self, config: EngineConfig, launch: Launch, log: Path) -> None:
        python = _python(config)
        # Bound but not listening: the kernel gives the port to nobody else, and vLLM, which reuses it, can bind it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        port = self._reservation.getsockname()[1]
        self.url, self._log, self._config = f"http://127.0.0.1:{port}", log, config
        self._server = Server(self.url, timeout_s=30)
        scratch = tempfile.mkdtemp(prefix="megatron-eagle-states-")
        self._flags = [*launch.flags, f"--tensor-parallel-size={config.tensor_parallel}", *config.args]
        command = [python, str(_VLLM), "serve", *self._flags, *_speculation(launch, scratch)]
        command += ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={MODEL_NAME}"]
        cores = ",".join(map(str, launch.cores or os.sched_getaffinity(0)))
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch(0o600)  # vLLM prints its flags, which may hold a token.
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", _HERE / "keeper.py", scratch, cores, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=_environment(python, launch.gpus),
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

    def room(self) -> Room:
        """Once it is ready, if it was launched with --max-num-seqs. No endpoint gives that flag's last value."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--max-num-seqs", "--max_num_seqs", type=int)
        sequences = parser.parse_known_args(self._flags)[0].max_num_seqs
        context = self._server.get("/v1/models").json()["data"][0]["max_model_len"]
        cached = re.search(r'\bkv_cache_size_tokens="(\d+)"', self._server.get("/metrics").text)
        return Room(context, sequences, int(cached[1]) if cached else None)

    def stop(self) -> None:
        """Returns once its workers have ended too."""
        self._keeper.communicate(b"\n")  # A forked worker may hold the pipe open, so closing it isn't enough.
        self._server.close()
        self._reservation.close()

    def _is_healthy(self) -> bool:
        try:
            self._server.get("/health")
        except RequestFailed:
            return False
        return True

    def _last_error(self) -> str:
        with self._log.open(errors="replace") as log:
            log.seek(self._log_start)
            return _first_error(log.read())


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


def _first_error(output: str) -> str:
    """That is the cause. The later ones only say that a child process failed. pydantic's go on in indented lines."""
    output = re.sub(r"(?m)^(?:\(.*?\) )?(?:INFO|WARNING) .*", "", output)  # A warning may quote an error that it fears.
    errors = re.findall(r"\b(?:\w+Error|error): .*(?:\n .*)?", output) or output.splitlines()[-1:]
    return " ".join(errors[0].split())[:500] if errors else "it printed nothing."


def _python(config: EngineConfig) -> str:
    python = shutil.which(Path(str(config.python)).expanduser())
    require(python, f"engine.python={config.python} is no program. Name the Python of an install of vLLM.")
    return str(Path(str(python)).absolute())


def _environment(python: str, gpus: Sequence[str] = ()) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    # vLLM compiles with tools that were installed beside it, such as ninja.
    firsts = {"PYTHONPATH": str(_VLLM.parent), "PATH": str(Path(python).parent)}
    paths = {name: os.pathsep.join(filter(None, [first, os.environ.get(name)])) for name, first in firsts.items()}
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    return _DEFAULTS | inherited | _LOOPBACK | devices | paths
