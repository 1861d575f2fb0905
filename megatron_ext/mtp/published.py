"""Finds a head in a model's files or in an export, and makes it fit a target."""

import glob
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import digest, staging, write_json
from megatron_ext.mtp.families import declared_layers, family_of
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.spec import MtpSpec, spec_of
from megatron_ext.mtp.tensors import (
    fp8_formats,
    from_tensors,
    head_names,
    quantisation_of,
    require_whole_head,
    skeleton,
)
from megatron_ext.publishing.folders import read_config
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.hub import INDEX, Source, read_index

logger = logging.getLogger(__name__)

_WHOLE_MODELS = ("ForCausalLM", "ForConditionalGeneration")
_NEXTN = "NextN"
"""SGLang's export script adds this to the architecture of a folder with the head alone."""


def is_mtp(config: dict[str, Any]) -> bool:
    """Returns whether this is a whole model's config, or an export's copy of one.

    Other drafts also copy a target's keys, but under another architecture.
    """
    is_models = all(
        str(name).removesuffix(_NEXTN).endswith(_WHOLE_MODELS) for name in config.get("architectures") or []
    )
    return is_models and "draft_vocab_size" not in config and bool(family_of(config) or declared_layers(config))


def has_head(target: TargetFiles) -> bool:
    """Returns whether the target has an MTP head of any kind. Until its tensors are listed, its config decides."""
    config, files = read_config(target.folder), _files_by_tensor(target.folder)
    if files is None or family_of(config) is None:
        return bool(declared_layers(config))
    return bool(head_names(spec_of(config, target.name), files))


def read_spec(folder: Path, name: str, target_layers: int) -> MtpSpec:
    """Reads the spec. If the tensors' names are known without a download, it also checks them."""
    spec, files, _ = _as_in_its_model(folder, name, target_layers)
    if files is not None:
        _head_files(spec, files, name)
    return spec


def head_folder(source: Source, cache: Path, target_layers: int) -> Path:
    """Returns a folder with only the head, as vLLM reads it. Only the shards that hold the head are fetched."""
    folder = source.locate(["config.json", INDEX])
    if not (folder / INDEX).exists():
        folder = source.with_weights(["config.json"])
    spec, files, stored_names = _as_in_its_model(folder, source.name, target_layers)
    require(files is not None, f"{source.name} has no safetensors weights, and pickles can run code. Convert it.")
    wanted = _head_files(spec, files or {}, source.name)
    shards = sorted(set(wanted.values()))
    folder = source.locate(["config.json", *map(glob.escape, shards)])
    if wanted == files and shards == ["model.safetensors"] and not _is_nextn(read_config(folder)):
        return folder
    with _reading(source.name):
        stats = [
            (str(path.resolve()), path.stat().st_size, path.stat().st_ctime_ns) for path in map(folder.joinpath, shards)
        ]
    extracted = cache / f"mtp-head-{digest([spec.config, stats])}"
    if not extracted.exists():
        stored = _load(folder, {stored_names[name]: shard for name, shard in wanted.items()})
        with staging(extracted) as staged:
            staged.mkdir()
            tensors = {name: stored[stored_names[name]] for name in wanted}
            save_file(tensors, staged / "model.safetensors", {"format": "pt"})
            write_json(staged / "config.json", spec.config)
        logger.info("Copied the MTP head of %s to %s.", source.name, extracted)
    return extracted


def _is_nextn(config: dict[str, Any]) -> bool:
    return any(str(name).endswith(_NEXTN) for name in config.get("architectures") or [])


def _as_in_its_model(folder: Path, name: str, layers: int) -> tuple[MtpSpec, dict[str, str] | None, dict[str, str]]:
    """Returns the head's spec, each tensor's file and each tensor's stored name.

    Tensors are keyed by the names that they have in a whole model with this many `layers`. A NextN folder differs from
    that: it says that its model has one layer, and stores the head as layer 0.
    """
    config, files, stored_as = read_config(folder), _files_by_tensor(folder), f"model.layers.{layers}."
    if _is_nextn(config):
        config["architectures"] = [str(one).removesuffix(_NEXTN) for one in config["architectures"]]
        if config.get("num_hidden_layers") in (0, 1):
            config["num_hidden_layers"], stored_as = layers, "model.layers.0."
    stored_names = {stored.replace(stored_as, f"model.layers.{layers}."): stored for stored in files or {}}
    renamed = files and {tensor: files[stored] for tensor, stored in stored_names.items()}
    return spec_of(config, name), renamed, stored_names


def read_draft(folder: Path) -> MtpDraft:
    """Reads the head in fp32, on the host."""
    spec = spec_of(read_config(folder), str(folder))
    return from_tensors(spec, _head_tensors(spec, folder), str(folder))


def spec_beside(head: MtpSpec, target: TargetFiles) -> MtpSpec:
    """Returns the spec from the target's config. vLLM builds a head from that, whatever the head's folder says."""
    spec = spec_of(read_config(target.folder), target.name)
    ours, theirs = ({key: list(w.shape) for key, w in skeleton(one).state_dict().items()} for one in (head, spec))
    unlike = sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
    require(
        head.family == spec.family and head.target_layers == spec.target_layers and not unlike,
        f"The head is from a {head.family.title} model with {head.target_layers} layers, and doesn't fit {target.name}"
        f"{f' in {unlike[:3]}' if unlike else ''}. Name the model that the target was tuned from.",
    )
    if has_head(target):
        # This checks the target's own head, whose format the export will take.
        read_spec(target.folder, target.name, target.layer_count)
    else:
        require(
            quantisation_of(spec.config) in ({}, quantisation_of(head.config)),
            f"{target.name} is quantised and has no head of its own, so the form in which vLLM would read one is "
            "unknown. Set draft.path to a model with the same quantization_config, or name the unquantised target.",
        )
    return spec


def draft_beside(draft: MtpDraft, spec: MtpSpec, target: TargetFiles) -> MtpDraft:
    """Gives the head the quantisation of the target's own head, which is the one that vLLM expects."""
    if not quantisation_of(spec.config):
        formats = {}
    elif target.weight_files and has_head(target):
        formats = fp8_formats(spec, _head_tensors(spec, target.folder), target.name)
    else:
        formats = draft.spec.fp8
    spec = replace(spec, router_bias=draft.spec.router_bias, fp8=formats)
    return MtpDraft.from_weights(spec, draft.vocabulary, draft.state_dict())


def _files_by_tensor(folder: Path) -> dict[str, str] | None:
    """Returns each tensor's file, or None if the folder has neither an index nor weights, as before a download."""
    if (indexed := read_index(folder)) is not None:
        return indexed
    files: dict[str, str] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with _reading(str(folder)), safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path.name)
    return files or None


def _head_files(spec: MtpSpec, files: dict[str, str], model: str) -> dict[str, str]:
    names = head_names(spec, files)
    require(
        names,
        f"{model} has no MTP head in its files. transformers leaves it out when it saves a model, so for a fine-tune "
        "set draft.path to the model that it was tuned from.",
    )
    require_whole_head(spec, names, model)
    return {name: files[name] for name in names}


def _head_tensors(spec: MtpSpec, folder: Path) -> dict[str, Tensor]:
    return _load(folder, _head_files(spec, _files_by_tensor(folder) or {}, str(folder)))


def _load(folder: Path, files: dict[str, str]) -> dict[str, Tensor]:
    """Memory-maps the tensors, so they are read from disk only as they are used."""
    tensors: dict[str, Tensor] = {}
    for shard in set(files.values()):
        with _reading(str(folder)), safe_open(folder / shard, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name, place in files.items() if place == shard}
    return tensors


@contextmanager
def _reading(model: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"The weights of {model} are damaged or missing ({one_line(error)}). Fetch it again."
        ) from error
