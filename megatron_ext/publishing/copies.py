"""Copies an exported or published draft."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from megatron_ext.target.hub import weights_in


def copy_draft(source: Path, folder: Path) -> None:
    """Copies a draft's config and tensors unchanged, joining any shards into one file."""
    folder.mkdir(parents=True)
    shutil.copyfile(source / "config.json", folder / "config.json")
    shards, weights = weights_in(source), folder / "model.safetensors"
    if len(shards) == 1:
        shutil.copyfile(shards[0], weights)
    else:
        tensors = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
        save_file(tensors, weights, {"format": "pt"})
