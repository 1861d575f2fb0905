"""What every stage starts from: the ranks, the log, and the target's parts, each loaded when first needed."""

import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub.utils import disable_progress_bars
from transformers.utils.logging import disable_progress_bar

from megatron_ext.config import Config
from megatron_ext.data.templating import ChatFormat
from megatron_ext.errors import UserError
from megatron_ext.files import digest
from megatron_ext.kernels.launch import INTERPRETED
from megatron_ext.locks import locked
from megatron_ext.parallel.world import World, join_world
from megatron_ext.run.folder import RunFolder
from megatron_ext.run.record import RunRecord, newest_record
from megatron_ext.slurm.config import exit_margin
from megatron_ext.slurm.environment import find_placement, job_deadline
from megatron_ext.stages.chat import chat_format
from megatron_ext.stages.computation import computation
from megatron_ext.stages.engines import Engines
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, load_embedding_and_head
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.loading import choose_mode, load_target
from megatron_ext.target.model import Target
from megatron_ext.training.preemption import StopRequest

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = (
    "Out of memory. Lower train.micro_batch_tokens with data.max_length, draft.chunk_rows, eval.batch_size or "
    "generate.batch_size; or set target.shard=true, features.cache=always or parallel=fsdp. "
    "dry_run=true shows what each part needs."
)


class Session:
    """The ranks of one run, and the parts of the target that its stages share."""

    def __init__(self, config: Config, world: World, stack: ExitStack) -> None:
        self.config, self.world, self.stack = config, world, stack
        self.folder = RunFolder(config.folder)
        self._target: Target | None = None
        self.kernels = config.draft.kernels
        """A stage that has a draft settles `auto` by a trial. Until then the target takes the torch path."""
        self._target_kernels = "torch"

    @cached_property
    def files(self) -> TargetFiles:
        with self.world.together():
            return TargetFiles(self.config.target)

    @cached_property
    def chat(self) -> ChatFormat:
        return chat_format(self.config, self.files)

    @cached_property
    def stop_ids(self) -> set[int]:
        return self.files.stop_ids() | self.chat.end_of_turn_ids()

    @cached_property
    def target_fingerprint(self) -> str:
        files = self.files
        return self.world.by_leader(lambda _: files.fingerprint(self.config.cache_folder / "digests"))

    @cached_property
    def computation(self) -> dict[str, str]:
        return computation(self.config, self.files, self.world.device.type)

    @cached_property
    def states_digest(self) -> str:
        """Names what the hidden states depend on, besides the tokens and the dtype. Your server may be quantised."""
        how = "features.server" if self.config.features.server else self.computation["engine.args"]
        return digest([self.target_fingerprint, how]) if how else self.target_fingerprint

    @cached_property
    def begun(self) -> RunRecord | None:
        """That of the run in the folder, if it has a checkpoint."""
        return self.world.by_leader(lambda _: newest_record(self.folder))

    def claim(self, recipe: str, *outputs: str) -> None:
        self.world.by_leader(lambda _: self.folder.claim(outputs, self.config.inputs(recipe)))

    @cached_property
    def embedding_and_head(self) -> EmbeddingAndHead:
        files = self.files
        self.world.by_leader(lambda _: files.weight_files)  # One download, however long.
        with self.world.together():
            return load_embedding_and_head(files, self.world.device)

    @cached_property
    def engines(self) -> Engines:
        engines = Engines(self.config, self.world, self.files)
        self.stack.callback(engines.stop)
        return engines

    @property
    def shards_target(self) -> bool:
        return self.config.target.shard and self.world.size > 1

    def target(self, taps: Sequence[int]) -> Target:
        can_fuse = self.world.device.type == "cuda" or INTERPRETED
        kernels = "triton" if self.kernels == "triton" and can_fuse else "torch"
        if self._target is None:
            frozen, shards = self.embedding_and_head, self.world.size if self.shards_target else 1
            logger.info("Loading the layers of %s in %s.", self.files.name, frozen.embedding.dtype)
            with self.world.together():
                self._target = load_target(self.files, frozen, taps, shards, kernels)
            # Decoding a batch may take any time, as long as the passes keep coming.
            self._target.model.register_forward_pre_hook(lambda *_: self.world.watchdog.heartbeat())
        elif kernels != self._target_kernels:
            with self.world.together():
                choose_mode(self._target, kernels, self.config.target.attention is not None)
        self._target.taps, self._target_kernels = list(taps), kernels
        return self._target

    def release_target(self) -> None:
        self._target = None
        if self.config.serves_target:
            self.engines.release()
        if self.world.device.type == "cuda":
            gc.collect()  # A sharded model refers to itself.

    def lock(self, path: Path) -> None:
        """Holds `path` until the session ends."""
        self.world.by_leader(lambda _: self.stack.enter_context(locked(path)))


@contextmanager
def open_session(config: Config, stop: StopRequest | None = None) -> Iterator[Session]:
    """`stop` is for a caller that began to listen for signals earlier."""
    with ExitStack() as stack:
        stop = stop or stack.enter_context(StopRequest().listening())
        if config.train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        world = stack.enter_context(join_world(find_placement(), config.parallel, stop.reason))
        if world.device.type == "cuda":  # cuDNN's attention makes a plan for each new length, and ours never repeat.
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        if deadline := world.by_leader(lambda _: job_deadline()):
            stop.stop_at = deadline - exit_margin(config.train.exit_margin_s, deadline - time.time())
        if not world.leads:  # They would all say the same.
            package = logging.getLogger("megatron_ext")
            stack.callback(package.setLevel, package.level)
            package.setLevel(logging.ERROR)
        if not (world.leads and os.isatty(2)):
            disable_progress_bars()
        disable_progress_bar()
        try:
            yield Session(config, world, stack)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise UserError(_OUT_OF_MEMORY) from error
            raise
