"""The session that every stage starts from: a config, the ranks, and the target's parts, each loaded on first use."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars
from transformers.utils.logging import disable_progress_bar

from megatron_ext.backends.base import TargetBackend
from megatron_ext.backends.choice import choose_backend
from megatron_ext.config import Config
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.errors import UserError
from megatron_ext.files import digest
from megatron_ext.locks import locked
from megatron_ext.monitoring.spending import Spending
from megatron_ext.parallel.world import World, join_world
from megatron_ext.run.chat import chat_format
from megatron_ext.run.folder import RunFolder
from megatron_ext.run.record import RunRecord, newest_record
from megatron_ext.slurm.config import exit_margin
from megatron_ext.slurm.environment import find_placement, job_deadline
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, load_embedding_and_head
from megatron_ext.target.files import TargetFiles
from megatron_ext.training.preemption import StopRequest

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = (
    "Out of memory. Lower train.micro_batch_tokens with data.max_length, draft.chunk_rows, eval.batch_size or "
    "generate.batch_size; or set target.shard=true, features.cache=always or parallel=fsdp. "
    "dry_run=true shows what each part needs."
)


class _Resource[T]:
    """Like `cached_property`, but one value is shared by a session and all those that `with_config` derives from it."""

    def __init__(self, load: Callable[[Any], T]) -> None:
        self._load = load

    def __get__(self, session: "Session", _: type | None = None) -> T:
        if self._load.__name__ not in session.resources:
            session.resources[self._load.__name__] = self._load(session)
        return session.resources[self._load.__name__]


@dataclass(frozen=True, eq=False)
class Session:
    """One config, with the ranks and the parts of the target that it runs on.

    A session's config never changes. A step that resolves settings returns a new session, which shares the resources.
    """

    config: Config
    world: World
    stack: ExitStack
    started: float = field(default_factory=time.monotonic)
    """The time from which `train.minutes` counts."""
    resources: dict[Any, Any] = field(default_factory=dict, repr=False)
    """The resources that are loaded so far. None of them depends on a setting that is resolved later."""

    def with_config(self, resolved: Config) -> "Session":
        """Returns a session for the same run, with more of its settings resolved."""
        return replace(self, config=resolved)

    def for_another_run(self, config: Config) -> "Session":
        """Returns a session for another run on the same target. It shares the ranks and the time limit."""
        return replace(self, config=config, resources={"files": self.files, "target_digest": self.target_digest})

    def shared[T](self, kind: type[T]) -> T:
        """Returns the run's one instance of `kind`, in which a back end keeps what it has loaded or started."""
        return self.resources.setdefault(kind, kind())

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.folder)

    @property
    def engine_logs(self) -> Path:
        return self.folder.engine_logs

    @_Resource
    def files(self) -> TargetFiles:
        with self.world.together():
            return TargetFiles(self.config.target)

    @_Resource
    def chat(self) -> ChatFormat:
        return chat_format(self.config, self.files)

    @_Resource
    def stop_ids(self) -> set[int]:
        return self.files.stop_ids() | self.chat.end_of_turn_ids()

    @_Resource
    def target_digest(self) -> str:
        files = self.files
        return self.world.by_leader(lambda _: files.fingerprint(self.config.digests_folder))

    @cached_property
    def backend(self) -> TargetBackend:
        return choose_backend(self)

    @_Resource
    def states_digest(self) -> str:
        """A digest of what the hidden states depend on, besides the tokens and the dtype.

        A user's server may be quantised.
        """
        reader = self.backend.reader
        how = "features.server" if reader.is_users else reader.flags
        return digest([self.target_digest, how]) if how else self.target_digest

    @_Resource
    def resumed_run(self) -> RunRecord | None:
        """The latest checkpoint's RunRecord, or None. A dry run ignores the record of another method or target."""
        record = self.world.by_leader(lambda _: newest_record(self.folder))
        if record and self.config.dry_run and not record.seems_of(self.config.draft.method, self.files):
            logger.warning(
                "%s holds a %s run for %s. This plan is for a new run, which needs another output_dir.",
                *(self.folder.path, record.method, record.served.name),
            )
            return None
        return record

    def claim(self, recipe: str, *outputs: str) -> None:
        self.world.by_leader(lambda _: self.folder.claim(outputs, self.config.inputs(recipe)))

    @_Resource
    def embedding_and_head(self) -> EmbeddingAndHead:
        files = self.files
        self.world.by_leader(lambda _: files.weight_files)  # One rank downloads them, with no time limit.
        with self.world.together():
            return load_embedding_and_head(files, self.world.device)

    def count_spending(self, recipe: str) -> None:
        """Adds this command's device time to that of the run, until the session ends."""
        world, engine = self.world, self.config.engine
        on_gpus = world.device.type == "cuda"
        devices = max(world.size, engine.tensor_parallel if engine.python else 1) if on_gpus else 1
        if world.leads:
            counting = self.shared(Spending).counting(
                self.folder.path, recipe, world.device.type, devices, self.started
            )
            self.stack.enter_context(counting)

    def lock(self, path: Path) -> None:
        """Holds `path` until the session ends."""
        self.world.by_leader(lambda _: self.stack.enter_context(locked(path)))


@contextmanager
def open_session(config: Config, stop: StopRequest | None = None, started: float | None = None) -> Iterator[Session]:
    """Joins the other ranks and yields a session.

    `stop` and `started` are for a caller that is already listening for signals, or already counting time.
    """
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
        if not world.leads:  # The other ranks would log the same lines.
            package = logging.getLogger("megatron_ext")
            stack.callback(package.setLevel, package.level)
            package.setLevel(logging.ERROR)
        if not (world.leads and os.isatty(2)):
            disable_progress_bars()
        disable_progress_bar()
        try:
            yield Session(config, world, stack, started or time.monotonic())
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise UserError(_OUT_OF_MEMORY) from error
            raise
