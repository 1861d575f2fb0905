"""Checks what an installation of vLLM supports, starts its server on loopback, and stops it."""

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
from megatron_ext.monitoring.progress import progress
from megatron_ext.serving.config import EngineConfig, has_flag
from megatron_ext.serving.http import RequestFailed, Server

MODEL_NAME = "target"
"""The name under which our engines serve their model."""
_HERE = Path(__file__).parent
PLUGIN_FOLDER = _HERE / "plugin"
_VLLM = PLUGIN_FOLDER / "megatron_eagle_vllm.py"
# Environment variables that vLLM must not inherit. They would make it join our ranks' rendezvous, be refused by its
# connectors, or lock us out of its server.
_WITHHELD = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PYTORCH_(CUDA_)?ALLOC_CONF|VLLM_API_KEY"
)
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# With any of these flags, vLLM's processes may have to reach those on other hosts.
_BEYOND_ONE_HOST = ("--host", "--nnodes", "--data-parallel-address", "--distributed-executor-backend")
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@dataclass(frozen=True)
class Launch:
    """The settings with which one engine is started."""

    flags: Sequence[str]
    """The arguments of `vllm serve`, starting with the model's folder."""
    state_layers: Sequence[int] = ()
    """The layers whose input hidden states the engine returns for every token."""
    speculation: Mapping[str, Any] | None = None
    """The `--speculative-config` for serving a draft. It is used only if `state_layers` is empty."""
    gpus: Sequence[str] = ()
    """The engine's CUDA_VISIBLE_DEVICES. If this is empty, the engine sees the same GPUs as this process."""
    cores: Collection[int] = ()
    """The engine's CPU cores. If this is empty, the engine uses this process's cores."""


@dataclass(frozen=True)
class Abilities:
    """The features that an installation of vLLM supports for one target."""

    version: str
    gives_states: bool
    context: int
    """The longest sequence that the model, or `engine.args`, allows."""


@dataclass(frozen=True)
class Room:
    """The capacity of a running engine."""

    context: int
    """The most tokens in one sequence."""
    sequences: int
    cached_tokens: int | None
    """The KV cache's size in tokens, for all sequences together. vLLM doesn't report it with --disable-log-stats."""


@progress("importing vLLM")
def ask_abilities(config: EngineConfig, flags: Sequence[str]) -> Abilities:
    """Asks vLLM what it supports for the target. This takes as long as importing vLLM, and loads no weights."""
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
        # The socket is bound but not listening, so the kernel gives the port to nobody else. vLLM can still bind it,
        # because it sets SO_REUSEADDR too.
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

    @progress("starting vLLM")
    def wait_until_ready(self, poll: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._config.start_timeout_s
        while not self._is_healthy():
            if self._keeper.poll() is not None:
                raise UserError(
                    f"vLLM exited during startup: {self._last_error()} See {self._log}, and check engine.python and "
                    "engine.args."
                )
            require(
                time.monotonic() < deadline,
                f"vLLM was not ready after engine.start_timeout_s={self._config.start_timeout_s:g}. See {self._log}.",
            )
            poll()
            time.sleep(0.5)

    def room(self) -> Room:
        """Returns the capacity of the engine, which must be ready and have been launched with --max-num-seqs.

        No endpoint reports that flag, so its last value is parsed from the command line.
        """
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--max-num-seqs", "--max_num_seqs", type=int)
        sequences = parser.parse_known_args(self._flags)[0].max_num_seqs
        context = self._server.get("/v1/models").json()["data"][0]["max_model_len"]
        cached = re.search(r'\bkv_cache_size_tokens="(\d+)"', self._server.get("/metrics").text)
        return Room(context, sequences, int(cached[1]) if cached else None)

    def stop(self) -> None:
        """Stops the engine, and returns once its workers have ended too."""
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


def serving_command(config: EngineConfig) -> tuple[list[str], dict[str, str]]:
    """Returns the command `vllm serve` for the user's own server, and its environment, with all their variables."""
    python = _python(config)
    loopback = {} if has_flag(config.args, *_BEYOND_ONE_HOST) else _LOOPBACK
    return [python, str(_VLLM), "serve"], _DEFAULTS | loopback | dict(os.environ) | _paths(python)


def states_flags(layers: Sequence[int], folder: str, connector: Mapping[str, str] | None = None) -> list[str]:
    """Returns the flags that make vLLM write the input hidden states of `layers` into `folder`."""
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
    """Returns the first error in vLLM's output, which is the cause.

    Later ones only say that a child process failed. pydantic's errors continue on indented lines, so the next such line
    is included.
    """
    # A warning may quote an error that didn't occur.
    output = re.sub(r"(?m)^(?:\(.*?\) )?(?:INFO|WARNING) .*", "", output)
    errors = re.findall(r"\b(?:\w+Error|error): .*(?:\n .*)?", output) or output.splitlines()[-1:]
    return " ".join(errors[0].split())[:500] if errors else "it printed nothing."


def _python(config: EngineConfig) -> str:
    python = shutil.which(Path(str(config.python)).expanduser())
    require(python, f"engine.python={config.python} is not a program. Give the Python that vLLM is installed in.")
    return str(Path(str(python)).absolute())


def _environment(python: str, gpus: Sequence[str] = ()) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    return _DEFAULTS | inherited | _LOOPBACK | devices | _paths(python)


def _paths(python: str) -> dict[str, str]:
    # vLLM compiles with tools that were installed beside it, such as ninja.
    firsts = {"PYTHONPATH": str(PLUGIN_FOLDER), "PATH": str(Path(python).parent)}
    return {name: os.pathsep.join(filter(None, [first, os.environ.get(name)])) for name, first in firsts.items()}
