"""Finds the log files of a source, and says which other files it leaves out."""

import errno
import glob
import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.data.config import Source
from megatron_ext.data.reading.folders import Listing, format_of, list_source
from megatron_ext.errors import require

_FORMATS = (".jsonl", ".json", ".ndjson", ".log", ".parquet", ".arrow", ".csv", ".tsv")
_NEVER_LOGS = "lost+found"
"""A folder at the root of every ext4 volume, which only root can list."""


@dataclass
class LogFiles(Listing):
    """The logs of one source."""

    unreadable: dict[Path, str] = field(default_factory=dict)
    """The files and folders that couldn't be read, each with its error."""


def log_files(source: Source, ours: Collection[Path]) -> LogFiles:
    """Lists a folder's logs at any depth, or all that a glob matches.

    The paths in `ours`, and their contents, are left out.
    """
    path, places = Path(source.path).expanduser(), [place.resolve() for place in ours]
    if path.is_dir():
        found = _walk(path, places)
        found.keep(lambda file: format_of(file) in _FORMATS, "not named as a log is; a glob reads any name")
        return found
    if not path.exists():
        fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        require(fixed.is_dir(), f"There are no logs at {source.path}. Give a folder, a glob or a file.")
    matches = list_source(source)
    skipped = {why: [one for one in paths if not _is_in(one, places)] for why, paths in matches.skipped.items()}
    files = [file for file in matches.files if not _is_in(file, places)]
    return LogFiles(files, {why: paths for why, paths in skipped.items() if paths})


def _walk(root: Path, ours: Collection[Path]) -> LogFiles:
    """Lists the files under `root`. It follows links, and enters each folder only once."""
    found, entered, pending = LogFiles([]), set(), [root]
    while pending:
        path = pending.pop()
        try:
            if path != root and _is_in(path, ours):
                continue
            if path != root and (path.name.startswith(".") or path.name == _NEVER_LOGS):
                found.skipped.setdefault("hidden", []).append(path)
            elif path.is_file():
                found.files.append(path)
            elif not path.is_dir():
                found.skipped.setdefault("no file, or a link to none", []).append(path)
            elif (real := path.resolve()) not in entered:
                entered.add(real)
                pending += sorted(path.iterdir(), reverse=True)
        except OSError as error:
            if error.errno != errno.ENOENT:  # Otherwise it was removed just now.
                found.unreadable[path] = str(error.strerror)
    return found


def _is_in(path: Path, places: Collection[Path]) -> bool:
    return any(map(Path(os.path.realpath(path)).is_relative_to, places))  # `resolve` raises on a link that loops.
