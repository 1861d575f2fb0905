"""A draft's folder, whatever the method: `config.json` beside safetensors weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.vocabulary import vocabulary_maps
from megatron_ext.errors import UserError, require
from megatron_ext.files import read_json, require_version, staging, write_json

FORMAT_VERSION = 1
_VERSION_KEY = "megatron_eagle_format"
_OURS = {"config.json", "model.safetensors", "README.md"}


@contextmanager
def exporting(draft: Drafter, config: dict[str, Any], folder: Path, dtype: torch.dtype) -> Iterator[Path]:
    """Writes the draft to the yielded folder, for the block to check. If that succeeds, it becomes `folder`."""
    foreign = sorted(path.name for path in folder.glob("*") if path.name not in _OURS)
    require(not foreign, f"{folder} holds {foreign[:3]}, which a new export would remove. Move that elsewhere.")
    weights = {name: weight.to("cpu", dtype) for name, weight in draft.state_dict().items()}
    broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
    require(not broken, f"The draft's {broken[:3]} are not finite in {dtype}. Export an earlier checkpoint.")
    with staging(folder) as staged:
        staged.mkdir()
        tensors = weights | vocabulary_maps(draft.vocabulary.cpu(), draft.spec)
        (staged / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        write_json(staged / "config.json", {_VERSION_KEY: FORMAT_VERSION, **config})
        yield staged


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    require(path.is_file(), f"{folder} has no config.json. Name an exported draft, such as a run's draft folder.")
    config = read_json(path)
    require(isinstance(config, dict), f"{path} is not a draft's config. Fetch or export it again.")
    require_version(config.get(_VERSION_KEY, 1), FORMAT_VERSION, folder)
    return config


def read_tensors(folder: Path) -> dict[str, Tensor]:
    paths = sorted(folder.glob("model*.safetensors"))
    require(paths, f"{folder} has no model.safetensors, and a pickled .bin can run code. Convert it to safetensors.")
    try:
        return {name: tensor for path in paths for name, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise UserError(f"The weights in {folder} are damaged ({error}). Fetch or export them again.") from error
