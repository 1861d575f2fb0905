"""Ties what was measured in a run's folder to the draft that it was measured on."""

from pathlib import Path

from megatron_ext.files import digest, file_digest


def draft_digest(folder: Path) -> str:
    """A short name for an exported draft's tensors, which a measurement stores under this function's name."""
    return digest([file_digest(path) for path in sorted(folder.glob("model*.safetensors"))])
