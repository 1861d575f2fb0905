"""The vLLM servers of a run: those that it starts on its own devices, or the user's."""

import json
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from megatron_ext.backends.base import Host
from megatron_ext.config import Config
from megatron_ext.errors import require
from megatron_ext.serving.process import Abilities, EngineProcess, Launch, Room, ask_abilities
from megatron_ext.serving.prompts import IMAGE_FLAG
from megatron_ext.serving.states import IN_FLIGHT
from megatron_ext.target.files import TargetFiles, has_windows_and_no_recurrence, is_hybrid
from megatron_ext.target.served import ONE_CACHE_GROUP

logger = logging.getLogger(__name__)

BESIDE_TRAINING = 0.5
"""The part of its usual memory that an engine gets while training runs on the same GPUs."""
_SPARE_BYTES = 4 << 30  # For the head's logits, and for what vLLM takes beyond its part.
# Sequences at once, for each device. vLLM's own 1,024 take memory from the cache, and a hybrid model that lacks room
# for the recurrent state of each does not start. On a CPU, more would only make each answer outlast its timeout.
_SEQUENCES, _SEQUENCES_OF_A_HYBRID, _SEQUENCES_ON_A_CPU = 256, 64, 32
_MOST_SEQUENCES = 512


@dataclass
class EngineState:
    """The abilities of a run's vLLM install, and the engine that is running. All the run's sessions share this."""

    abilities: Abilities | None = None
    running: ExitStack = field(default_factory=ExitStack)
    role: tuple[tuple[int, ...], bool] | None = None
    """The layers whose states the engine gives, and whether it runs beside training. Another role needs a restart."""
    longest_sequence: int = 0
    url: str = ""
    capacity: int = 0
    """The number of sequences that the engine holds at once. If ranks share the engine, this is one rank's part."""
    context: int = 0
    """The most tokens that one sequence may have."""


@dataclass(frozen=True)
class RankResources:
    """The GPU and the cores that one rank can give to an engine."""

    host: str
    gpu: str
    free_fraction: float
    cores: set[int]


class Engines:
    """The servers of one session. Every rank makes the same calls.

    On each node, every `engine.tensor_parallel` ranks share one engine on their devices, which the first starts.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._world, self._files = host, host.world, host.files
        self.state = host.shared(EngineState)

    def check(self, needs_states: bool) -> None:
        """Refuses an install of vLLM that can't do the job. It needs no weights, so call it before any are read."""
        files, abilities = self._files, self._abilities
        require(
            abilities.gives_states or not needs_states,
            f"vLLM {abilities.version} can't give the hidden states of {files.name} ({files.model_config.model_type}). "
            "Remove engine.python to use transformers.",
        )

    def url(self, taps: Sequence[int] = (), beside_training: bool = False, longest_prompt: int = 0) -> str:
        """Returns the address of this rank's engine, which is started unless the running one will do.

        With `taps`, the engine gives those layers' hidden states and the last layer's output.
        """
        state, layers = self.state, state_layers(self._files, taps)
        longest = self._longest_sequence(longest_prompt)
        if state.role != (layers, beside_training) or state.longest_sequence < longest:
            self.release()
            engine = self.started(layers, beside_training=beside_training, longest_prompt=longest_prompt)
            state.url = self._host.stack.enter_context(state.running).enter_context(engine)
            state.role, state.longest_sequence = (layers, beside_training), longest
        return state.url

    def release(self) -> None:
        """Returns once every rank's engine has given its memory back."""
        self.state.running.close()
        self.state.role = None
        self._world.gather(None)

    @contextmanager
    def started(
        self,
        layers: Sequence[int] = (),
        speculation: Mapping[str, Any] | None = None,
        flags: Sequence[str] = (),
        beside_training: bool = False,
        longest_prompt: int = 0,
    ) -> Iterator[str]:
        """Yields the address of a new engine, which has the GPUs and the cores of the ranks that share it."""
        world, device = self._world, self._world.device
        self.check(needs_states=bool(layers))
        if layers and has_windows_and_no_recurrence(self._files.model_config):
            flags = [ONE_CACHE_GROUP, *flags]  # In a group of their own, the states take many times the KV cache.
        if device.type == "cuda":
            torch.cuda.empty_cache()
        world.by_leader(lambda _: self._files.weight_files)  # One rank downloads them, with no time limit.
        ranks_resources = world.gather(
            RankResources(socket.gethostname(), _gpu_name(device), _free_fraction(device), os.sched_getaffinity(0))
        )
        with ExitStack() as stack:
            with world.together() as poll:
                group = self._group([resources.host for resources in ranks_resources])
                found: Any = None
                if world.rank == group[0]:
                    ours = [ranks_resources[rank] for rank in group]
                    flags = [*self._flags(ours, beside_training, self._longest_sequence(longest_prompt)), *flags]
                    cores = set[int]().union(*(resources.cores for resources in ours))
                    found = self._start(Launch(flags, layers, speculation, self._gpus(ours), cores), stack, poll)
            url, room = world.gather(found)[group[0]]
            self.state.context, self.state.capacity = room.context, max(self._held_at_once(room) // len(group), 1)
            yield url

    @property
    def _abilities(self) -> Abilities:
        if self.state.abilities is None:
            self.state.abilities = self._ask_abilities()
        return self.state.abilities

    def _ask_abilities(self) -> Abilities:
        files = self._files
        require(
            not files.adapter,
            f"{files.name} is a LoRA adapter, and vLLM would run its base. Merge it, or remove engine.python.",
        )
        flags = [f"--model={files.folder.absolute()}", *self._model_flags]
        return self._world.by_leader(lambda _: ask_abilities(self._host.config.engine, flags))

    def _start(self, launch: Launch, stack: ExitStack, poll: Callable[[], None]) -> tuple[str, Room]:
        log = self._host.engine_logs / f"rank-{self._world.rank}.log"
        logger.info("Starting vLLM %s for %s. Its log is %s.", self._abilities.version, self._files.name, log)
        engine = EngineProcess(self._host.config.engine, launch, log)
        stack.callback(engine.stop)
        engine.wait_until_ready(poll)
        return engine.url, engine.room()

    def _longest_sequence(self, longest_prompt: int) -> int:
        """Returns the engine's `--max-model-len`. vLLM doesn't start if it lacks the memory for one such sequence."""
        return min(longest_sequence(self._host.config, longest_prompt), self._abilities.context)

    def _held_at_once(self, room: Room) -> int:
        """Returns how many requests the KV cache holds. With more, vLLM preempts some and computes them again."""
        generate = self._host.config.generate
        length = min(generate.max_prompt_tokens + generate.max_new_tokens, room.context)
        return min(room.sequences, room.cached_tokens // length) if room.cached_tokens else room.sequences

    def _group(self, hosts: Sequence[str]) -> list[int]:
        """Returns the ranks that share this one's engine.

        A lone process gives its engine as many devices as it needs.
        """
        size, rank = self._host.config.engine.tensor_parallel, self._world.rank
        if len(hosts) == 1:
            return [rank]
        local = [other for other, host in enumerate(hosts) if host == hosts[rank]]
        require(
            len(local) % size == 0,
            f"engine.tensor_parallel={size} doesn't divide the {len(local)} ranks on {hosts[rank]}. Change either.",
        )
        first = local.index(rank) // size * size
        return local[first : first + size]

    def _gpus(self, ranks_resources: Sequence[RankResources]) -> list[str]:
        if self._world.size == 1 or self._world.device.type != "cuda":
            return []
        gpus = [resources.gpu for resources in ranks_resources]
        require(
            len(set(gpus)) == len(gpus),
            "The ranks that share an engine can't see one another's GPUs. Ask Slurm for --gpus-per-node, in place of "
            "--gpus-per-task or --gpu-bind.",
        )
        return gpus

    @property
    def _model_flags(self) -> list[str]:
        dtype = self._files.dtype_name(self._world.device.type)
        return [f"--dtype={dtype}", *(["--trust-remote-code"] if self._files.settings.trust_remote_code else [])]

    def _flags(
        self, ranks_resources: Sequence[RankResources], beside_training: bool, longest_sequence: int
    ) -> list[str]:
        flags = [str(self._files.folder.absolute()), *self._model_flags]
        flags += [f"--max-model-len={longest_sequence}", f"--max-num-seqs={self._sequences(beside_training)}"]
        flags += ["--no-enable-log-requests", "--disable-uvicorn-access-log"]
        if images := self._host.chat.images:
            flags += [
                IMAGE_FLAG,
                *([f"--mm-processor-kwargs={json.dumps(images.arguments)}"] if images.arguments else []),
            ]
        if template := self._host.config.data.chat_template:
            flags.append(f"--chat-template={Path(template).expanduser().absolute()}")
        if self._world.device.type != "cuda":
            return [*flags, "--enforce-eager"]
        memory = min(resources.free_fraction for resources in ranks_resources) * (
            BESIDE_TRAINING if beside_training else 1.0
        )
        return [*flags, f"--gpu-memory-utilization={memory:.2f}"]

    def _sequences(self, beside_training: bool) -> int:
        if beside_training:
            each = IN_FLIGHT
        elif self._world.device.type != "cuda":
            each = _SEQUENCES_ON_A_CPU
        else:
            each = _SEQUENCES_OF_A_HYBRID if is_hybrid(self._files.model_config) else _SEQUENCES
        return min(each * self._host.config.engine.tensor_parallel, _MOST_SEQUENCES)


def longest_sequence(config: Config, longest_prompt: int = 0) -> int:
    """Returns the most tokens that a run asks of the target in one sequence."""
    evaluated = config.eval.max_new_tokens + config.eval.chain_lengths[-1]
    return max(config.data.max_length + max(config.generate.max_new_tokens, evaluated), longest_prompt + evaluated)


def memory_fraction(free: float, total: float) -> float:
    """Returns the fraction of a GPU that an engine gets when no training runs beside it."""
    return min((free - _SPARE_BYTES) / total, 0.9)


def state_layers(files: TargetFiles, taps: Sequence[int]) -> tuple[int, ...]:
    """Returns the layers whose inputs an engine gives: the taps, and the last layer's output."""
    return tuple(dict.fromkeys([*taps, files.layer_count])) if taps else ()


def _gpu_name(device: torch.device) -> str:
    """Returns the GPU's name for another process on this node. A launcher may have shown each rank only some GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index] if device.type == "cuda" and visible else str(device.index)


def _free_fraction(device: torch.device) -> float:
    return memory_fraction(*torch.cuda.mem_get_info(device)) if device.type == "cuda" else 1.0
