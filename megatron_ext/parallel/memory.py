"""Measures the devices' memory. Every rank must make the same calls, and gets the minimum over the ranks."""

import socket

import psutil
import torch

from megatron_ext.parallel.world import World


def free_bytes(world: World) -> int:
    """Returns how much a rank could still allocate."""
    return min(world.gather(_free_here(world)))


def own_bytes(world: World) -> int:
    """Returns how much a rank could hold in all: the free memory, and what it holds now."""
    on_gpu = world.device.type == "cuda"
    held = torch.cuda.memory_allocated(world.device) if on_gpu else psutil.Process().memory_info().rss
    return min(world.gather(_free_here(world) + held))


def total_bytes(world: World) -> int:
    """Returns the size of a GPU's memory, whoever uses it."""
    return min(world.gather(torch.cuda.mem_get_info(world.device)[1]))


def _free_here(world: World) -> int:
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(world.device)[0]
    neighbours = world.gather(socket.gethostname()).count(socket.gethostname())
    return psutil.virtual_memory().available // neighbours
