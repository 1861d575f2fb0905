"""The vLLM servers of a run: those that it starts on its own devices, or the user's."""

import logging
import os
import shlex
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_ext.config import Config
from megatron_ext.errors import require
from megatron_ext.features.remote import RemoteTarget
from megatron_ext.parallel.world import World
from megatron_ext.serving.families import vllm_gives_states
from megatron_ext.serving.process import EngineProcess, Launch, states_flags
from megatron_ext.serving.states import StatesClient
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.files import TargetFiles

logger = logging.getLogger(__name__)

_SPARE_BYTES = 4 << 30  # For the head's logits, and for what vLLM takes beyond its share.


@dataclass(frozen=True)
class _Role:
    """What an engine was started for. One that is wanted for anything else is started again."""

    layers: tuple[int, ...]
    beside_training: bool


class Engines:
    """The servers of one session. Every rank makes the same calls.

    On each node, every `engine.tensor_parallel` ranks share one engine on their devices, which the first starts.
    """

    def __init__(self, config: Config, world: World, files: TargetFiles) -> None:
        self._config, self._world, self._files = config, world, files
        self._running = ExitStack()
        self._role: _Role | None = None
        self._url = ""
        self._served: RemoteTarget | None = None

    def url(self, taps: Sequence[int] = (), beside_training: bool = False) -> str:
        """Of this rank's engine. With `taps`, it can give them and the last layer's output."""
        role = _Role(self._layers(taps), beside_training)
        if role != self._role:
            architecture = (self._files.model_config.architectures or [""])[0]
            require(
                not taps or vllm_gives_states(architecture) is not False,
                f"vLLM can't give the hidden states of {architecture}. Remove engine.python to use transformers.",
            )
            self.stop()
            self._url = self._running.enter_context(self.started(role.layers, share=0.5 if beside_training else 1.0))
            self._role = role
        return self._url

    def served(self, taps: Sequence[int], frozen: EmbeddingAndHead, beside_training: bool = False) -> RemoteTarget:
        """From `features.server` if that is set, and from this rank's engine if not."""
        features, world = self._config.features, self._world
        require(frozen.final_norm, f"The final norm of {self._files.name} can't be told apart, so vLLM can't stand in.")
        urls = features.servers or [self.url(taps, beside_training)]
        if self._served is None or self._served.tap_count != len(taps):
            advice = f"See {self._log}."
            if features.servers:
                advice = f"Serve the target with: {shlex.join(states_flags(self._layers(taps), 'SHARED_FOLDER'))}"
            key = os.environ.get(self._config.generate.api_key_env, "").strip() if features.servers else ""
            client = StatesClient(urls, len(taps) + 1, frozen.embedding.shape[1], features.timeout_s, advice, key)
            served = RemoteTarget(self._running.enter_context(closing(client)), frozen, len(taps))
            prompt = self._files.tokenizer.encode("Name three rivers, and say where each of them flows.")
            with world.together():
                # Every server is checked, and so is every rank's view of the shared folder.
                for url in urls if world.leads else [urls[world.rank % len(urls)]]:
                    served.require_same_model(url, prompt)
            self._served = served
        return self._served

    def stop(self) -> None:
        self._running.close()
        self._role, self._served = None, None

    @contextmanager
    def started(
        self,
        layers: Sequence[int] = (),
        speculation: Mapping[str, Any] | None = None,
        flags: Sequence[str] = (),
        share: float = 1.0,
    ) -> Iterator[str]:
        """Yields the address of a new engine for this rank, which takes `share` of its GPUs' free memory."""
        world, device = self._world, self._world.device
        require(
            not self._files.adapter,
            f"{self._files.name} is a LoRA adapter, and vLLM would run its base. Merge it, or remove engine.python.",
        )
        if device.type == "cuda":
            torch.cuda.empty_cache()
        world.by_leader(lambda _: self._files.weight_files)  # One download, however long.
        ranks = world.gather((socket.gethostname(), _gpu_name(device), _free_share(device)))
        with ExitStack() as stack:
            with world.together() as poll:
                group, url = self._group([host for host, _, _ in ranks]), ""
                if world.rank == group[0]:
                    memory = share * min(ranks[rank][2] for rank in group)
                    gpus = [ranks[rank][1] for rank in group] if world.size > 1 and device.type == "cuda" else []
                    launch = Launch([*self._flags(memory), *flags], layers, speculation, gpus)
                    url = self._start(launch, stack, poll)
            yield world.gather(url)[group[0]]

    @property
    def _log(self) -> Path:
        return self._config.folder / "engines"

    def _layers(self, taps: Sequence[int]) -> tuple[int, ...]:
        return (*taps, self._files.config.num_hidden_layers) if taps else ()

    def _start(self, launch: Launch, stack: ExitStack, poll: Callable[[], None]) -> str:
        log = self._log / f"rank-{self._world.rank}.log"
        logger.info("Starting vLLM for %s. Its log is %s.", self._files.name, log)
        engine = EngineProcess(self._config.engine, launch, log)
        stack.callback(engine.stop)
        engine.wait_until_ready(poll)
        return engine.url

    def _group(self, hosts: Sequence[str]) -> list[int]:
        """The ranks that share this one's engine. A lone process gives its engine as many devices as it needs."""
        size, rank = self._config.engine.tensor_parallel, self._world.rank
        if len(hosts) == 1:
            return [rank]
        local = [other for other, host in enumerate(hosts) if host == hosts[rank]]
        require(
            len(local) % size == 0,
            f"engine.tensor_parallel={size} doesn't divide the {len(local)} ranks on {hosts[rank]}. Change either.",
        )
        first = local.index(rank) // size * size
        return local[first : first + size]

    def _flags(self, memory: float) -> list[str]:
        files, device = self._files, self._world.device
        flags = [
            f"--model={files.folder.absolute()}",
            f"--dtype={str(files.dtype(device.type)).removeprefix('torch.')}",
        ]
        flags += ["--max-model-len=auto", "--no-enable-log-requests", "--disable-uvicorn-access-log"]
        flags += ["--trust-remote-code"] if files.settings.trust_remote_code else []
        if template := self._config.data.chat_template:
            flags.append(f"--chat-template={Path(template).expanduser().absolute()}")
        return [*flags, f"--gpu-memory-utilization={memory:.2f}" if device.type == "cuda" else "--enforce-eager"]


def _gpu_name(device: torch.device) -> str:
    """As another process on this node must name it. A launcher may have shown each rank only some."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index] if device.type == "cuda" and visible else str(device.index)


def _free_share(device: torch.device) -> float:
    if device.type != "cuda":
        return 1.0
    free, total = torch.cuda.mem_get_info(device)
    return min((free - _SPARE_BYTES) / total, 0.9)
