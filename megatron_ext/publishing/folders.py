"""Reads and writes a draft's folder for any method. The folder has `config.json` and safetensors weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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
from megatron_ext.target.hub import weights_in

FORMAT_VERSION = 2
VERSION_KEY = "megatron_eagle_format"
_LEAST_LIKENESS = 0.5  # Unrelated models are near 0, and a fine-tune is near 1.


def exporting(
    draft: Drafter, config: dict[str, Any], folder: Path, dtype: torch.dtype, weights: dict[str, Tensor] | None = None
) -> AbstractContextManager[Path]:
    """Works as `writing_draft` does, for a draft's weights in `dtype` and its vocabulary maps.

    Pass `weights` if the engines need them in another form than the draft's `state_dict`.
    """
    weights = {name: weight.to("cpu", dtype) for name, weight in (weights or draft.state_dict()).items()}
    return writing_draft(weights | vocabulary_maps(draft.vocabulary.cpu(), draft.spec), config, folder)


@contextmanager
def writing_draft(tensors: dict[str, Tensor], config: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Writes a draft to the yielded folder, for the block to check. If that succeeds, it becomes `folder`."""
    if broken := [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        dtype = tensors[broken[0]].dtype
        raise UserError(f"The draft's {broken[:3]} are not finite in {dtype}. Export an earlier checkpoint.")
    with staging(folder) as staged:
        staged.mkdir()
        (staged / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        write_json(staged / "config.json", {VERSION_KEY: FORMAT_VERSION, **config})
        yield staged


def as_exported[D: Drafter](draft: D, dtype: torch.dtype) -> D:
    """Returns an fp32 copy of the draft on the host, with its weights rounded as an export rounds them."""
    rounded = {name: weight.to("cpu", dtype).float() for name, weight in draft.state_dict().items()}
    return draft.from_weights(draft.spec, draft.vocabulary.cpu(), rounded)


def require_same_draft(found: Tensor, expected: Tensor, described_alike: bool) -> None:
    """Checks an export by comparing the reloaded draft's output, `found`, with the trained draft's, `expected`."""
    error = float((found - expected).norm() / expected.norm())
    if not (error < 1e-3 and described_alike):
        raise RuntimeError(
            f"The exported draft is not the trained one (logits differ by {error:.1e}), so it was not published. "
            "This is a bug in megatron-eagle. The checkpoints are unharmed."
        )


@contextmanager
def reading_config(folder: Path, title: str) -> Iterator[dict[str, Any]]:
    """Yields the draft's config. If a missing or mistyped field makes the block raise, the error names the file."""
    config, path = read_config(folder), folder / "config.json"
    try:
        yield config
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a valid {title} config ({type(error).__name__}: {error}). Fetch it again."
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    require(path.is_file(), f"{folder} has no config.json. Name an exported draft, such as a run's draft folder.")
    config = read_json(path)
    require(isinstance(config, dict), f"{path} is not a draft's config. Fetch or export it again.")
    require_version(config.get(VERSION_KEY, 1), FORMAT_VERSION, folder)
    return config


def read_tensors(folder: Path) -> dict[str, Tensor]:
    paths = weights_in(folder)
    require(paths, f"{folder} has no model.safetensors, and a pickled .bin can run code. Convert it to safetensors.")
    try:
        return {name.removeprefix("model."): tensor for path in paths for name, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise UserError(f"The weights in {folder} are damaged ({error}). Fetch or export them again.") from error


def brought(own: Tensor | None, targets: Tensor | None, name: str, folder: Path) -> Tensor | None:
    """Returns the draft's own copy of one of the target's matrices if it differs from the target's, or else None.

    It differs if, for example, the draft was trained for a base model and the target is a fine-tune.
    """
    if own is None or targets is None:
        return None
    require(
        own.shape == targets.shape and _likeness(own, targets) > _LEAST_LIKENESS,
        f"The {name} in {folder} is not the target's, nor that of a model which the target was tuned from. "
        "Name the target that the draft was trained for, or a fine-tune of it.",
    )
    own = own.to(targets.dtype)
    return None if torch.equal(own, targets.cpu()) else own


def _likeness(first: Tensor, second: Tensor) -> float:
    """Returns the cosine similarity of two matrices, over a sample of their rows."""
    step = max(len(first) // 1024, 1)
    first, second = (part[::step].cpu().float().flatten() for part in (first, second))
    return float(torch.cosine_similarity(first, second, dim=0))


def assemble[D: Drafter](
    kind: type[D], spec: Spec, tensors: dict[str, Tensor], embedding: Tensor | None, folder: Path
) -> D:
    """Builds an fp32 draft from a folder's tensors. `embedding` is the target's embedding matrix."""
    vocabulary = read_vocabulary(tensors.get("d2t"), spec, folder)
    # speculators stores copies of the target's tensors as `verifier_*`.
    others = ("embed_tokens.", "d2t", "t2d", "verifier_")
    weights = {name: tensor.float() for name, tensor in tensors.items() if not name.startswith(others)}
    try:
        draft = kind.from_weights(spec, vocabulary, weights)
    except RuntimeError as error:
        raise UserError(f"{folder} is not the draft that its config describes: {one_line(error)}") from error
    draft.brought_embedding = brought(tensors.get("embed_tokens.weight"), embedding, "embedding", folder)
    return draft
