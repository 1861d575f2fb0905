"""Lists a source's files, and records which files of a folder are skipped and why."""

import glob
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.data.config import Source
from megatron_ext.errors import UserError, require
from megatron_ext.files import read_json

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_ROTATION = re.compile(r"(\.[a-z]+)[._-]\d[\d._:TZ+-]*$", re.IGNORECASE)
"""Matches a suffix and what log rotation puts after it, as in .jsonl.2, .log-20270131 and .csv.2027.01.31."""
# File kinds, in order of preference. A folder of conversations often has statistics and notes beside them, so only the
# first kind that it has is read.
_KINDS = ((".jsonl", ".ndjson", ".json", ".parquet", ".arrow"), (".csv", ".tsv"), (".txt",))
_NOT_DATA = re.compile(r"(dataset_(dict|infos?)\.json|(readme|licen[cs]e)\.txt)", re.IGNORECASE)
_SPLITS = {  # These are the words that `datasets` recognises for each split.
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_BUNDLED = {f"bundled:{name}": Path(__file__).parents[1] / "bundled" / f"{name}.jsonl" for name in ("train", "eval")}
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")


@dataclass
class Listing:
    """A source's files in name order. The list is empty for a hub dataset, and for a path that doesn't exist."""

    files: list[Path]
    skipped: dict[str, list[Path]] = field(default_factory=dict)
    """The skipped files, grouped by the reason."""
    only_split: str | None = None
    """The folder's only split, if that is read in place of the requested one."""

    def keep(self, wanted: Callable[[Path], object], reason: str) -> None:
        others = [path for path in self.files if not wanted(path)]
        if others:
            self.skipped.setdefault(reason, []).extend(others)
            self.files = sorted(set(self.files) - set(others))


def files_of(source: Source) -> list[Path]:
    """Returns the source's files, or an empty list for a hub dataset."""
    files, path = list_source(source).files, Path(source.path)
    on_hub = _HUB_ID.fullmatch(source.path) and _kind(path) is None and not path.exists()
    require(files or on_hub, f"No data file at {source.path}. Give a file, folder, glob or hub dataset (owner/name).")
    return files


def format_of(path: Path) -> str:
    """Returns the file's suffix in lower case, ignoring any that compression or log rotation has added."""
    return Path(_ROTATION.sub(r"\1", _uncompressed(path).name)).suffix.lower()


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def list_source(source: Source) -> Listing:
    path = _BUNDLED.get(source.path) or Path(source.path).expanduser()
    if path.is_file():
        return Listing([path])
    if path.is_dir():
        return _list_folder(path, source)
    listing = Listing(sorted(map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    parents = {parent for file in listing.files for parent in file.parents}
    listing.files = [file for file in listing.files if file not in parents]
    listing.keep(Path.is_file, "no file, and a glob reads only files")
    return listing


def _list_folder(folder: Path, source: Source) -> Listing:
    listing = Listing(sorted(folder.iterdir()))
    listing.keep(lambda path: path.name[0] != ".", "hidden")
    if source.subset and (folder / source.subset).is_dir() and not any(map(_is_data, listing.files)):
        listing.keep(lambda path: path.name == source.subset, f"not of subset {source.subset}")
    while any(map(Path.is_dir, listing.files)) and not any(map(_is_data, listing.files)):
        listing.files = sorted(
            inner for path in listing.files for inner in (path.iterdir() if path.is_dir() else [path])
        )
        listing.keep(lambda path: path.name[0] != ".", "hidden")
    listing.keep(lambda path: not path.is_dir(), "a folder beside data files; a glob with ** reads it")
    listing.keep(_is_data, "not a data file")
    for state in {path.with_name("state.json") for path in listing.files if path.suffix == ".arrow"}:
        _keep_saved_shards(listing, state)
    if not listing.files:
        found = ", ".join([path.name for paths in listing.skipped.values() for path in paths][:5]) or "nothing"
        suffixes = ", ".join(suffix for kind in _KINDS for suffix in kind)
        raise UserError(f"No data file at {source.path}: it holds {found}. A folder is read for {suffixes}.")
    _keep_split(listing, folder, source)
    best = min(_kind(path) or 0 for path in listing.files)
    listing.keep(lambda path: _kind(path) == best, "of another kind than the files read; name it to read it")
    read = set(listing.files)
    listing.keep(lambda path: path.suffix.lower() == ".gz" or path.with_suffix("") not in read, "a compressed copy")
    return listing


def _kind(path: Path) -> int | None:
    suffix = _uncompressed(path).suffix.lower()
    return next((rank for rank, kind in enumerate(_KINDS) if suffix in kind), None)


def _is_data(path: Path) -> bool:
    is_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return _kind(path) is not None and path.is_file() and not is_state and not _NOT_DATA.fullmatch(path.name)


def _keep_saved_shards(listing: Listing, state: Path) -> None:
    """Keeps only the shards that `save_to_disk` listed.

    An earlier save, or `map`, leaves other Arrow files beside them.
    """
    if not state.exists():
        return
    try:
        shards = {state.with_name(shard["filename"]) for shard in read_json(state)["_data_files"]}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{state} does not list the dataset's files. Save the dataset again.") from error
    for shard in shards:
        require(shard.exists(), f"{shard} is missing, though {state.name} lists it. Copy the whole dataset again.")
    listing.keep(lambda path: path.parent != state.parent or path in shards, f"not listed in {state.name}")


def _keep_split(listing: Listing, folder: Path, source: Source) -> None:
    """Keeps the files of the requested split.

    A file whose name gives no split is training data. In a folder with no training split, it serves any split.
    """

    def named(words: str, paths: Collection[Path]) -> set[Path]:
        word = re.compile(rf"(?<![^\W\d_])({words})(?![^\W\d_])", re.IGNORECASE)
        return {path for path in paths if word.search(str(path.relative_to(folder).with_suffix("")))}

    splits = {name: paths for name, words in _SPLITS.items() if (paths := named(words, listing.files))}
    wanted = next((name for name, words in _SPLITS.items() if source.split in words.split("|")), None)
    chosen = named(re.escape(source.split), listing.files)
    if source.split in _SPLITS or not chosen:
        chosen = splits.get(wanted or "", set())
    saved = (folder / "dataset_dict.json").exists()
    if saved:  # A saved `DatasetDict` has a folder for each split, whatever the splits are called.
        splits = {path.parent.name: set() for path in listing.files}
        chosen = {path for path in listing.files if path.parent.name == source.split}
    elif wanted == "train" or (wanted and "train" not in splits) or not (splits or chosen):
        chosen = chosen | set(listing.files).difference(*splits.values())
    if not chosen and len(splits) == 1 and source.split in ("train", "test"):
        (listing.only_split,) = splits
        return
    require(
        chosen,
        f"{source.path} has no split {source.split}: its files' names give {', '.join(splits)}. "
        "Set data.split or data.eval_split to one of those, or name the files with a glob.",
    )
    listing.keep(chosen.__contains__, f"not of split {source.split}")
