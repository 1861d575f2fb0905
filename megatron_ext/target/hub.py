"""Finds a model's folder: the user's own, the hub's cache, or a download from the hub or a mirror of it."""

import glob
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    DryRunError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from transformers.dynamic_module_utils import get_relative_imports

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import read_json
from megatron_ext.monitoring.progress import progress

logger = logging.getLogger(__name__)

_CONFIGS = ("config.json", "adapter_config.json")
INDEX = "model.safetensors.index.json"
_WEIGHTS, _ADAPTER = "model.safetensors", "adapter_model.safetensors"
USUAL_WEIGHTS = "model*.safetensors"
_SHARD = re.compile(r"[^/]+\.safetensors")
_TOKENIZER = ("tokenizer_config.json", "tokenizer.json")
_EXTRAS = (
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", "hf_quant_config.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json"),
    *("processor_config.json", "video_preprocessor_config.json", INDEX),
)
"""Few models need these files. They are fetched first, so a cache that has the others has these too."""
_NOT_SERVED = (403, 404)


class Source(NamedTuple):
    """A folder or a repository, and the config key that names it."""

    key: str
    name: str
    revision: str | None = None
    newest: bool = True

    def locate(self, patterns: list[str]) -> Path:
        return locate(self.key, self.name, self.revision, patterns, self.newest)

    def with_weights(self, patterns: list[str]) -> Path:
        """Works as `locate`, and fetches the weights too. The index may name any file, such as `mtp.safetensors`."""
        patterns = [*patterns, INDEX, USUAL_WEIGHTS]
        folder = self.locate(patterns)
        missing = [glob.escape(path.name) for path in weights_in(folder) if not path.exists()]
        return self.locate([*patterns, *missing]) if missing else folder


def weights_in(folder: Path) -> list[Path]:
    """Returns a model's safetensors files: those with the usual name, and each that its index names."""
    named = (read_index(folder) or {}).values()
    return sorted({*folder.glob(USUAL_WEIGHTS), *map(folder.joinpath, set(named))})


def read_index(folder: Path) -> dict[str, str] | None:
    """Returns each tensor's file, or None if there is no index or it is left over from shards that were merged."""
    if not (folder / INDEX).exists():
        return None
    index = read_json(folder / INDEX)
    files: Any = index.get("weight_map") if isinstance(index, dict) else None
    require(
        isinstance(files, dict) and all(_SHARD.fullmatch(str(name)) for name in files.values()),
        f"{folder / INDEX} doesn't map tensors to safetensors files of its folder. Fetch it again.",
    )
    return None if (folder / _WEIGHTS).exists() and _WEIGHTS not in files.values() else files


def locate(key: str, name: str, revision: str | None, patterns: list[str], newest: bool = True) -> Path:
    """Returns the folder `name`, or else a folder with that hub repository's files that match the patterns.

    Unless `newest` is set, the hub is asked only for what its cache lacks.
    """
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    repository = _Repository(name, revision, patterns)
    try:
        if newest or not repository.is_cached():
            with patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True), progress(f"downloading {name}"):
                repository.download()
        if folder := repository.folder:
            return folder
        raise FileNotFoundError("It has no config.json.")
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"{key}={name} is not a folder, and could not be fetched from the hub: {one_line(error)} "
            "Check the name, and for a gated model run `hf auth login`."
        ) from error


class _Repository:
    """The files at the top of a repository that match `patterns`."""

    def __init__(self, name: str, revision: str | None, patterns: list[str]) -> None:
        self._name, self._revision, self._patterns = name, revision, patterns

    @property
    def folder(self) -> Path | None:
        """The cache's snapshot of the revision."""
        paths = (try_to_load_from_cache(self._name, config, revision=self._revision) for config in _CONFIGS)
        return next((Path(path).parent for path in paths if isinstance(path, str)), None)

    def is_cached(self) -> bool:
        """Returns whether each file that may be needed is in the cache, or is known not to exist."""
        folder = self.folder
        if folder is None:
            return False
        with suppress(CachedRepoTreeNotFoundError):
            listed = {file.path for file in get_cached_repo_tree(self._name, revision=self._revision)}
            names = filter(self._wants, [*_EXTRAS, *_needed(folder)])
            return all((folder / name).exists() for name in names if name in listed)
        return all(map(self._is_known, filter(self._wants, _needed(folder))))

    def download(self) -> None:
        which: dict[str, Any] = {"allow_patterns": self._patterns, "ignore_patterns": ["*/*"]}
        try:
            # Without this trial, a failure to list the files would pass for a finished download.
            snapshot_download(self._name, revision=self._revision, dry_run=True, **which)
        except DryRunError as error:
            if isinstance(error.__cause__, HfHubHTTPError):
                self._download_by_name()
            elif self.folder:
                logger.warning("The hub is out of reach, so %s is what %s holds.", self._name, self.folder)
            else:
                raise ConnectionError(f"{one_line(error.__cause__ or error)}.") from error
        else:
            snapshot_download(self._name, revision=self._revision, **which)

    def _download_by_name(self) -> None:
        """Downloads from a mirror that can't list files, by asking for each name as `from_pretrained` does."""
        for config in _CONFIGS:  # These also move the revision on to its newest commit.
            self._fetch(config)
        if folder := self.folder:
            for names in (_EXTRAS, _needed(folder)):
                for name in names:
                    if self._wants(name) and not self._is_known(name):
                        self._fetch(name)

    def _fetch(self, name: str) -> None:
        """Downloads one file, if the hub has it. The code that reads the folder reports any file that it misses."""
        try:
            hf_hub_download(self._name, name, revision=self._revision)
        except RemoteEntryNotFoundError:
            pass
        except LocalEntryNotFoundError as error:  # A mirror may not say why it has no such file.
            cause = error.__cause__
            if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code in _NOT_SERVED):
                raise

    def _is_known(self, name: str) -> bool:
        return try_to_load_from_cache(self._name, name, revision=self._revision) is not None

    def _wants(self, name: str) -> bool:
        return "/" not in name and any(fnmatch(name, pattern) for pattern in self._patterns)


def _needed(folder: Path) -> Iterator[str]:
    """Yields the files that a model is loaded from. Some name others, so each is read after it has been yielded."""

    def read(name: str) -> dict:
        return read_json(folder / name) if (folder / name).exists() else {}

    yield from _TOKENIZER
    config, tokenizer = read("config.json"), read("tokenizer_config.json")
    if "chat_template" not in tokenizer:
        yield "chat_template.jinja"
    if "vision_config" in config:  # vLLM reads it, even for text.
        yield "preprocessor_config.json"
    yield from _code(folder, [config.get("auto_map"), tokenizer.get("auto_map")])
    yield "generation_config.json" if config else _ADAPTER
    if not (folder / INDEX).exists():
        yield _WEIGHTS
    if not (folder / _WEIGHTS).exists():
        yield INDEX
    yield from sorted(set((read_index(folder) or {}).values()))


def _code(folder: Path, auto_maps: list) -> Iterator[str]:
    """Yields the modules that the maps name, and those that they import.

    A name with `--` belongs to another repository, and is skipped.
    """
    classes, modules = list(auto_maps), []
    for entry in classes:
        if isinstance(entry, dict | list):
            classes.extend(entry.values() if isinstance(entry, dict) else entry)
        elif entry and "--" not in entry:
            modules.append(entry.rpartition(".")[0])
    for module in modules:
        yield (name := f"{module}.py")
        if (folder / name).exists():
            modules.extend(set(get_relative_imports(folder / name)) - set(modules))
