"""Runs a function on several real ranks. They are forked from a server that has done the slow imports once."""

import multiprocessing
import multiprocessing.forkserver
import os
import secrets
import socket
import traceback
from contextlib import chdir, suppress
from multiprocessing.connection import wait
from pathlib import Path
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


def _main(environment, pipe, device, function, arguments):
    os.environ.update(environment)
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
    processes = [
        fork(_main, environment, sender, device, function, arguments)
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
                succeeded, results[receiver] = receiver.recv()
                assert succeeded, results[receiver]
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[receiver] for receiver in receivers]
