"""Copies from the host to a GPU, under one rule: all device memory belongs to the step's stream.

torch reuses a freed block at once for the stream that it belongs to. That is safe however far the host has run ahead,
because the stream runs its kernels in order. Memory of another stream would be safe only while every use was declared.
"""

import functools

import torch
from torch import Tensor

_LARGE_BYTES = 1 << 24
"""A copy smaller than this occupies the step's stream for less than a millisecond."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queues a copy on the step's stream, and does not wait for the device."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def stage(tensor: Tensor, device: torch.device) -> Tensor:
    """Prepares a tensor in the loading thread. A small one is only pinned, and the step then queues its copy.

    Copying cached or served hidden states would take about a tenth of the step's stream, so a second stream copies
    them. The copy starts when the earlier users of its memory are done, and ends before anyone else gets the tensor.
    """
    pinned = tensor.pin_memory()
    if pinned.nbytes < _LARGE_BYTES:
        return pinned
    step, copying = torch.cuda.current_stream(device), _copying_stream(device)
    on_device = torch.empty_like(pinned, device=device)
    copying.wait_stream(step)
    with torch.cuda.stream(copying):
        return on_device.copy_(pinned)  # This thread waits until the copy is done.


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
