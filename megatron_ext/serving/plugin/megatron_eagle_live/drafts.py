"""Reads a draft into a worker's memory, and checks that it can take the place of the one that vLLM started with."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .errors import Refusal
from .versions import CONFIG, WEIGHTS, target_of

_UNREAD_KEYS = ("transformers_version", "_name_or_path", "megatron_eagle_format")
_CAST_ON_LOADING = (torch.float32, torch.float16, torch.bfloat16)
_PICKLE = "mask_embedding.pt"
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Slot:
    """The facts about a server that decide which drafts it can take."""

    dtype: torch.dtype
    vocab_size: int
    """The size of the target's vocabulary."""
    borrowed: Collection[str]
    """The names of the draft's modules that are the target's own, such as `embed_tokens`."""


@dataclass(frozen=True)
class Form:
    """All that vLLM fixes about a draft when it starts."""

    config: dict[str, Any]
    tensors: dict[str, str]
    """The shape and kind of each tensor that is loaded."""
    borrowed: dict[str, str]
    """The digest of each tensor for which vLLM uses the target's own."""
    target: str | None
    """The digest of the target that the draft was made for, if its home records one."""


@dataclass(frozen=True)
class Draft:
    """A checked draft. It doesn't depend on its files, so the bytes that were checked are those that are loaded."""

    form: Form
    tensors: dict[str, Tensor]
    """These leave out any that would be written into the target."""
    digest: str


def read_draft(folder: Path, slot: Slot, served: Form | None) -> Draft:
    """Returns the draft in the folder. Raises a `Refusal` if it is damaged, or its form is not the `served` one."""
    config, tensors, digest = _read_files(folder)
    if (folder / _PICKLE).exists():
        raise Refusal(f"it has {_PICKLE}, and a running server opens no pickle", "restart")
    for name, tensor in tensors.items():
        _require_valid(name, tensor, slot)
    own = {name: tensor for name, tensor in tensors.items() if set(name.split(".")).isdisjoint(slot.borrowed)}
    form = Form(
        {key: value for key, value in config.items() if key not in _UNREAD_KEYS},
        {name: _describe(tensor) for name, tensor in own.items()},
        {name: _digest(tensor) for name, tensor in tensors.items() if name not in own},
        target_of(folder),
    )
    if served:
        _require_same_form(form, served)
    return Draft(form, own, digest)


def is_finite(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Returns True if no value is NaN or infinite in that dtype. It needs little memory, and takes FP8 too."""
    if not tensor.is_floating_point():
        return True
    return all(part.to(dtype).isfinite().all() for part in tensor.flatten().split(_VALUES_AT_ONCE))


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor], str]:
    try:
        # The weights are copied, since a mapped file that somebody shortens would kill the worker.
        text, weights = (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
    except OSError as error:
        raise Refusal(f"it can't be read ({error})", "retry") from error
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise Refusal(f"its {CONFIG} is damaged ({error})", "replace") from error
    try:
        tensors = safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise Refusal(f"its {WEIGHTS} is cut short or damaged ({error})", "replace") from error
    digest = hashlib.sha256(text)
    digest.update(weights)
    return config, tensors, digest.hexdigest()


def _require_valid(name: str, tensor: Tensor, slot: Slot) -> None:
    # The draft's NaNs would reach the KV cache, whose blocks the target reuses.
    if not is_finite(tensor, slot.dtype):
        raise Refusal(f"its {name} is not finite in {slot.dtype}", "replace")
    if name == "d2t":  # On a GPU, an index out of range ends the server.
        tokens = torch.arange(tensor.numel()) + tensor.flatten()
        is_in_range = ((tokens >= 0) & (tokens < slot.vocab_size)).all()
        if not is_in_range or len(tokens.unique()) < len(tokens):
            raise Refusal("its d2t doesn't give each draft token one of the target's", "replace")


def _require_same_form(form: Form, served: Form) -> None:
    if form.target and served.target and form.target != served.target:
        raise Refusal("it was made for another target than the draft that this server started with", "restart")
    if change := _first_change(form.config, served.config):
        raise Refusal(f"in its {CONFIG}, {change}", "restart")
    if form.borrowed != served.borrowed:
        names = ", ".join(form.borrowed | served.borrowed)
        raise Refusal(f"its {names} differs from the served draft's, for which vLLM uses the target's own", "restart")
    if change := _first_change(form.tensors, served.tensors):
        # Under one config, a draft may or may not bring its own embedding and head. Any other change is damage.
        is_optional = change.startswith(("embed_tokens.", "lm_head.")) and form.tensors.keys() != served.tensors.keys()
        raise Refusal(f"its {change}", "restart" if is_optional else "replace")


def _first_change(new: dict[str, Any], old: dict[str, Any]) -> str | None:
    key = next((key for key in old | new if new.get(key) != old.get(key)), None)
    return key and f"{key} is {new.get(key, 'missing')}, where the served draft's is {old.get(key, 'missing')}"


def _describe(tensor: Tensor) -> str:
    kind = "floats" if tensor.dtype in _CAST_ON_LOADING else tensor.dtype
    return f"{list(tensor.shape)} of {kind}"


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
