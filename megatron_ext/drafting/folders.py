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
from megatron_ext.drafting.spec import Spec
from megatron_ext.drafting.vocabulary import read_vocabulary, vocabulary_maps
from megatron_ext.errors import UserError, one_line, require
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


def as_exported[D: Drafter](draft: D, dtype: torch.dtype) -> D:
    """A copy on the host, in fp32, with its weights rounded as an export's are."""
    rounded = {name: weight.to("cpu", dtype).float() for name, weight in draft.state_dict().items()}
    return draft.from_weights(draft.spec, draft.vocabulary.cpu(), rounded)


def require_same_draft(found: Tensor, expected: Tensor, described_alike: bool) -> None:
    """`found` is the output of the draft that was read back, and `expected` that of the trained one."""
    error = float((found - expected).norm() / expected.norm())
    if not (error < 1e-3 and described_alike):
        raise RuntimeError(
            f"The exported draft is not the trained one (logits differ by {error:.1e}), so it was not published. "
            "This is a bug in megatron-eagle. The checkpoints are unharmed."
        )


@contextmanager
def reading_config(folder: Path, title: str) -> Iterator[dict[str, Any]]:
    """Names the file in whatever a missing or mistyped field makes the block raise."""
    config, path = read_config(folder), folder / "config.json"
    try:
        yield config
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is no {title} config ({type(error).__name__}: {error}). Fetch it again.") from error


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
        return {name.removeprefix("model."): tensor for path in paths for name, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise UserError(f"The weights in {folder} are damaged ({error}). Fetch or export them again.") from error


def is_copy_of(own: Tensor, targets: Tensor) -> bool:
    """Whether a draft's matrix is the target's, up to the rounding of a 16-bit file."""
    same_shape = own.shape == targets.shape
    return same_shape and torch.allclose(own.bfloat16(), targets.to("cpu", torch.bfloat16), rtol=0.02, atol=1e-4)


def assemble[D: Drafter](
    kind: type[D], spec: Spec, tensors: dict[str, Tensor], embedding: Tensor | None, folder: Path
) -> D:
    """In fp32, from a folder's tensors. If they bring an embedding, it must be the target's `embedding`."""
    own, vocabulary = tensors.get("embed_tokens.weight"), read_vocabulary(tensors.get("d2t"), spec, folder)
    require(
        own is None or embedding is None or is_copy_of(own, embedding),
        f"{folder} has an embedding that is not the target's. Name the target that it was trained for.",
    )
    others = ("embed_tokens.", "d2t", "t2d", "verifier_")  # The last are speculators' copies of the target's.
    weights = {name: tensor.float() for name, tensor in tensors.items() if not name.startswith(others)}
    try:
        return kind.from_weights(spec, vocabulary, weights)
    except RuntimeError as error:
        raise UserError(f"{folder} is not the draft that its config describes: {one_line(error)}") from error
