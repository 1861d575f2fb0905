"""Runs a function on several real ranks. They are forked from a server that has done the slow imports once."""

import faulthandler
import multiprocessing
import multiprocessing.forkserver
import os
import secrets
import socket
import traceback
from contextlib import chdir, suppress
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch

from megatron_ext.parallel.config import ParallelConfig
from megatron_ext.parallel.world import join_world
from megatron_ext.slurm.environment import find_placement

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])


def start_fork_server():
    """If it isn't running. It never takes on the folder or the variables of the test that is first to need it."""
    with chdir(ROOT), patch.dict(os.environ, ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()


def fork(function, *arguments):
    """Gives the started process."""
    start_fork_server()
    process = FORKS.Process(target=function, args=arguments)
    process.start()
    return process


def free_port():
    """Below the ports that the kernel hands out, so that another test's connection can't take it in the meantime."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(10_000))) as probe:
            return probe.getsockname()[1]


def rank_environments(size):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def _main(environment, pipe, errors, device, function, arguments):
    os.environ.update(environment)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    faulthandler.enable(2)
    torch.set_num_threads(1)
    try:
        with join_world(find_placement(), ParallelConfig(device=device, timeout_s=240)) as world:
            result = function(world, *arguments)
            world.gather(None)
        pipe.send((True, result))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def on_ranks(size, function, *arguments, device="cpu"):
    """Gives each rank's `function(world, *arguments)`, which must not hold tensors."""
    pipes = [FORKS.Pipe(duplex=False) for _ in range(size)]
    errors = NamedTemporaryFile()  # noqa: SIM115
    processes = [
        fork(_main, environment, sender, errors.name, device, function, arguments)
        for environment, (_, sender) in zip(rank_environments(size), pipes, strict=True)
    ]
    for _, sender in pipes:
        sender.close()
    receivers, results = [receiver for receiver, _ in pipes], {}
    try:
        while pending := [receiver for receiver in receivers if receiver not in results]:
            ready = wait(pending, timeout=900)
            assert ready, "The ranks hung."
            for receiver in ready:
                try:
                    succeeded, results[receiver] = receiver.recv()
                except EOFError:
                    raise AssertionError(_last_words(processes[receivers.index(receiver)], errors.name)) from None
                assert succeeded, results[receiver]
    finally:
        for process in processes:
            process.kill()
            process.join()
        errors.close()
    return [results[receiver] for receiver in receivers]


def _last_words(process, errors):
    """Describes a crash or a watchdog's exit in one line, since pytest's summary shows only an error's first."""
    process.join()
    lines = [line.strip() for line in Path(errors).read_text(errors="replace").splitlines()]
    ours = [line.rpartition("/")[2] for line in lines if "_pytest" not in line and not line.startswith("WARNING")]
    start = next((at for at, line in enumerate(ours) if line.startswith(("Fatal", "Timeout", "terminate"))), -20)
    cpu = torch.backends.cpu.get_cpu_capability()
    return f"A rank died with exit code {process.exitcode} on {cpu}: {' | '.join(ours[start:])[:3000]}"
