"""The ranks of a run, and how they wait for, stop with and fail with one another."""

import os
import re
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.errors import Interrupted, UserError, one_line, require
from megatron_ext.parallel.config import ParallelConfig
from megatron_ext.parallel.watchdog import Watchdog
from megatron_ext.slurm.environment import Placement

_AS_LONG_AS_IT_TAKES = timedelta(days=20)
_LEAST_CONNECT_S = 60
_LOOPBACK = ("127.0.0.1", "localhost")
_FULL_GPU = re.compile("out of memory|Failed to CUDA calloc")  # These are CUDA's and NCCL's words.
_FAILED_GPU = re.compile("cuda error|cuda failure", re.IGNORECASE)

Poll = Callable[[], None]


@dataclass(frozen=True)
class World:
    """This rank, its device, and its connection to the other ranks."""

    rank: int
    size: int
    device: torch.device
    watchdog: Watchdog
    stop_reason: Callable[[], str | None]
    """A function that returns why this rank wants to stop, or None."""
    hosts: dist.ProcessGroup
    """A Gloo group, so that agreeing never waits for a GPU. It has no practical timeout: `watchdog` catches hangs."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def collect[T](self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        values: list[Any] = [value] * self.size * self.leads
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.hosts)
        return values

    def broadcast[T](self, value: T, source: int = 0) -> T:
        """Returns the value that rank `source` gives, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self.hosts)
        return box[0]

    def total(self, counts: np.ndarray) -> np.ndarray:
        """Returns the sum over the ranks, on every rank."""
        summed = torch.tensor(counts)
        if self.size > 1:
            dist.all_reduce(summed, group=self.hosts)
        return summed.numpy()

    def agreed_stop_reason(self) -> str | None:
        return self.first_of(self.stop_reason())

    def first_of(self, text: str | None) -> str | None:
        """Returns the text of the lowest rank that has one, on every rank."""
        (holder,) = _Ballot(self, text is not None).first_ranks()
        return None if holder is None else self.broadcast(text, holder)

    def deal[T](self, items: Sequence[T]) -> Iterator[T]:
        """Hands out the items in order, each to whichever rank asks first. Every rank must call this."""
        store, key = self.hosts.get_group_store(), self.broadcast(f"dealt/{uuid.uuid4()}")
        places = iter(lambda: store.add(key, 1) - 1, None)
        return (items[place] for place in takewhile(lambda place: place < len(items), places))

    @contextmanager
    def together(self, in_step: bool = True) -> Iterator[Poll]:
        """Wraps work of any length, in unequal shares, so that all ranks leave the block at once or all raise.

        Call the yielded function wherever stopping is safe. It raises `Interrupted` if any rank was asked to stop.
        Ranks that are `in_step` wait there for each other, and so stop at the same call. Otherwise it never waits,
        and the block must hold no other collective.
        """
        votes = _Votes(self)
        try:
            yield partial(votes.poll, wait=in_step)
        except SharedError:
            raise
        except (UserError, OSError) as error:
            votes.finish(one_line(error))
        votes.finish(None)

    def by_leader[T](self, work: Callable[[Poll], T]) -> T:
        """Rank 0 does the work while the others wait, and all get its result."""
        with self.together() as poll:
            result: Any = work(poll) if self.leads else None
        return self.broadcast(result)


class SharedError(UserError):
    """An error that every rank already knows of."""


class _Ballot:
    """An asynchronous reduction of this rank's flags with the other ranks'."""

    def __init__(self, world: World, *flags: bool) -> None:
        self._nobody = world.size
        self._ranks = torch.tensor([world.rank if flag else self._nobody for flag in flags])
        self._work = None
        if world.size > 1:
            self._work = dist.all_reduce(self._ranks, dist.ReduceOp.MIN, group=world.hosts, async_op=True)

    @property
    def is_counted(self) -> bool:
        return self._work is None or self._work.is_completed()

    def first_ranks(self) -> list[int | None]:
        """Waits for all ranks, and returns the lowest rank on which each flag is set, or None."""
        if self._work:
            self._work.wait()
        return [None if rank == self._nobody else rank for rank in self._ranks.tolist()]


class _Votes:
    """One block's votes on whether to go on. A rank reads each result before it votes again, so all read the same."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._open: _Ballot | None = None
        self._problem: str | None = None
        self._reason: str | None = None

    def poll(self, wait: bool) -> None:
        ballot = self._open or self._cast(done=False)
        if wait or ballot.is_counted:
            self._all_done(ballot)

    def finish(self, problem: str | None) -> None:
        self._problem = problem
        while not self._all_done(self._open or self._cast(done=True)):
            pass

    def _cast(self, done: bool) -> _Ballot:
        self._reason = self._world.stop_reason()
        self._open = _Ballot(self._world, not done, self._problem is not None, self._reason is not None)
        return self._open

    def _all_done(self, ballot: _Ballot) -> bool:
        self._open = None
        busy, failed, stopping = ballot.first_ranks()
        if failed is not None:
            raise SharedError(self._world.broadcast(self._problem, failed))
        if stopping is not None and busy is not None:
            raise Interrupted(self._world.broadcast(self._reason, stopping))
        return busy is None


def choose_device(config: ParallelConfig, local_rank: int = 0) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    require(count, "parallel.device=cuda, but torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    # A launcher that binds GPUs shows each rank only its own.
    require(count == 1 or local_rank < count, f"Rank {local_rank} of this node has no GPU: it has only {count}.")
    return torch.device("cuda", local_rank % count)


@contextmanager
def join_world(
    placement: Placement, config: ParallelConfig, stop_reason: Callable[[], str | None] = lambda: None
) -> Iterator[World]:
    """Yields the `World`. It uses the caller's process group if there is one, and otherwise creates one."""
    device = choose_device(config, placement.local_rank)
    if device.type == "cuda":
        with connecting(1, config.timeout_s):  # This makes the CUDA context, which needs memory too.
            torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # transformers shards by it, and srun doesn't set it.
        if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
            # A growing KV cache would otherwise leave a trail of blocks that are each too small for the next.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    ours = not dist.is_initialized()
    if ours:
        if placement.address in _LOOPBACK:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        timeout = timedelta(seconds=config.timeout_s)
        store = _store(placement, timeout)
        with connecting(placement.size, config.timeout_s):
            # Given a `device_id`, NCCL would connect each of megatron-core's many groups, used or not, in 8 GB.
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=store,
                rank=placement.rank,
                world_size=placement.size,
                timeout=2 * timeout,  # The watchdog goes first, since it shows where a rank is stuck.
            )
            connect(dist.group.WORLD, device)
    with connecting(dist.get_world_size(), config.timeout_s) as patience:
        # Gloo has one timeout for both connecting and waiting, so a group with a short timeout tests the connection
        # first.
        scout: Any = dist.new_group(backend="gloo", timeout=patience)
        dist.barrier(scout)
        hosts: Any = dist.new_group(backend="gloo", timeout=_AS_LONG_AS_IT_TAKES)
        dist.destroy_process_group(scout)
    world = World(dist.get_rank(), dist.get_world_size(), device, Watchdog(config.timeout_s), stop_reason, hosts)
    orderly = world.size == 1
    try:
        yield world
        orderly = True
    except (Interrupted, SharedError):
        orderly = True
        raise
    finally:
        if orderly:  # After one rank's crash, NCCL's teardown would wait for the others.
            dist.destroy_process_group(None if ours else hosts)


def connect(group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Makes NCCL connect the group now, while the GPU has room and a failure is cheap, and not at its first use."""
    dist.all_reduce(torch.zeros(1, device=device), group=group)


@contextmanager
def connecting(ranks: int, timeout_s: float) -> Iterator[timedelta]:
    """Guards the creation of process groups. Yields the time to allow, and ends the process if it takes far longer."""
    patience = max(timeout_s, _LEAST_CONNECT_S)
    try:
        with Watchdog(3 * patience)() if ranks > 1 else nullcontext():
            yield timedelta(seconds=patience)
    except RuntimeError as error:
        raise UserError(_why_not_connected(one_line(error))) from error


def _why_not_connected(error: str) -> str:
    if _FULL_GPU.search(error):
        return (
            f"The GPU is full before the run could start: {error[:400]} `nvidia-smi` lists the processes that hold its "
            "memory. End them, or choose another GPU with CUDA_VISIBLE_DEVICES."
        )
    if _FAILED_GPU.search(error):
        return (
            f"The GPU failed while the run was starting: {error[:400]} Check its free memory and its driver with "
            "`nvidia-smi`. NCCL_DEBUG=WARN shows more."
        )
    return (
        f"The ranks could not connect: {error[:400]} Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to "
        "a network interface on which all nodes reach one another. `ip -brief address` lists a node's."
    )


def _store(placement: Placement, timeout: timedelta) -> dist.Store:
    if placement.size == 1:
        return dist.HashStore()
    serves = placement.rank == 0 and not placement.hosted
    listener = None
    if serves and placement.address in _LOOPBACK:  # Left alone, torch listens on every interface.
        listener = socket.create_server(("127.0.0.1", placement.port)).detach()
    try:
        store = dist.TCPStore(
            placement.address, placement.port, placement.size, serves, timeout, master_listen_fd=listener
        )
    except dist.DistError as error:
        raise UserError(
            f"Rank {placement.rank} did not meet the others at {placement.address}:{placement.port}: "
            f"{one_line(error)[:200]} Set MASTER_ADDR and MASTER_PORT to a place that all nodes reach."
        ) from error
    return dist.PrefixStore(f"megatron-eagle/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
