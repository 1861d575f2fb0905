"""Tensors on disk with checksums, so that a zeroed or flipped byte is never trained on."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from megatron_ext.errors import one_line
from megatron_ext.files import DamagedFile, staging

CHECKSUM_CHARS = 8


def checksum(tensors: Iterable[Tensor]) -> str:
    """Returns the CRC-32 of the bytes of these host tensors."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data, value)
    return f"{value:0{CHECKSUM_CHARS}x}"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an error from reading a damaged file into a `DamagedFile` that names it."""
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged ({one_line(error)}). Delete it, and it is made again.") from error


def require_checksum(tensors: Iterable[Tensor], expected: str) -> None:
    if checksum(tensors) != expected:
        raise ValueError("it fails its checksum")


def save_checked(path: Path, tensors: Mapping[str, Tensor]) -> None:
    ordered = {name: tensors[name].contiguous() for name in sorted(tensors)}
    with staging(path) as staged:
        staged.write_bytes(save(ordered, {"checksum": checksum(ordered.values())}))


def load_checked(path: Path) -> dict[str, Tensor]:
    with reading(path), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
        require_checksum(tensors.values(), (file.metadata() or {}).get("checksum", ""))
    return tensors
