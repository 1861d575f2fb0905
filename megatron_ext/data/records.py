"""Turns files and hub datasets into records, each with the place it came from."""

import glob
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from megatron_ext.data.config import Source
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import content_digest, digest

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".jsonl.gz", ".ndjson.gz", ".json.gz")
_BUNDLED = {f"bundled:{name}": Path(__file__).parent / "bundled" / f"{name}.jsonl" for name in ("train", "eval")}
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
# Joining files that each begin with a byte order mark leaves one at the start of a line.
_BLANK = " \t\r\n\ufeff"
_BETWEEN_RECORDS = re.compile(f"[,{_BLANK}]*")


class BadRecord(UserError):
    """One record can't be used. The others may be fine."""


@dataclass(frozen=True)
class Record:
    where: str
    value: Any
    """What the record holds, or a `BadRecord` that says why it can't be read."""


def read_records(source: Source, max_chars: int) -> Iterator[Record]:
    paths = files_of(source)
    if not paths:
        for number, row in enumerate(_hub_dataset(source), 1):
            yield _row(f"{source.path}, row {number}", row, max_chars)
    for path in paths:
        try:
            yield from (_parquet if path.suffix.lower() == ".parquet" else _json)(path, max_chars)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UserError(f"{path} can't be read: {one_line(error)}. Save or download it again.") from error


def source_digest(source: Source, memo: Path) -> str:
    """Changes whenever the source's records do."""
    paths = files_of(source)
    return content_digest(paths, memo) if paths else digest(_hub_dataset(source)._fingerprint)


def files_of(source: Source) -> list[Path]:
    """The source's files in name order, or none for a hub dataset."""
    path = _BUNDLED.get(source.path) or Path(source.path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        paths = [file for file in path.iterdir() if file.name.lower().endswith(_SUFFIXES) and file.name[0] != "."]
    else:
        paths = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    paths = sorted(file for file in paths if file.is_file())
    on_hub = _HUB_ID.fullmatch(source.path) and not source.path.lower().endswith(_SUFFIXES) and not path.exists()
    require(paths or on_hub, f"No data file at {source.path}. Give a file, folder, glob or hub dataset (owner/name).")
    return paths


def _hub_dataset(source: Source) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.path, source.subset, split=source.split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{source.path} is no file, and the hub gave no dataset with split {source.split} and subset "
            f"{source.subset}: {one_line(error)} Check the name, data.split and data.subset."
        ) from error


def _parquet(path: Path, max_chars: int) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _row(f"{path}, row {number}", row, max_chars)


def _row(where: str, row: Any, max_chars: int) -> Record:
    return Record(where, _without_gaps(row) if len(str(row)) <= max_chars else _too_big(max_chars))


def _without_gaps(value: Any) -> Any:
    """A table gives every object in a column the keys of them all, so one tool would gain another's parameters."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return [_without_gaps(item) for item in value] if isinstance(value, list) else value


def _too_big(max_chars: int) -> BadRecord:
    return BadRecord(f"the record is longer than data.max_record_chars={max_chars}")


def _json(path: Path, max_chars: int) -> Iterator[Record]:
    name = path.name.lower()
    opener: Any = gzip.open if name.endswith(".gz") else open
    # Bytes that aren't UTF-8 become surrogates, which are refused later with their record's line.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as text:
        head = text.read(4096).lstrip(_BLANK)
        require("\0" not in head[:8], f"{path} is not UTF-8 text (UTF-16, or compressed?). Save it as UTF-8.")
        text.seek(0)
        one_per_line = not head.startswith(("[", "{\n"))
        yield from (_lines if one_per_line else _values)(path, text, max_chars)


def _lines(path: Path, text: TextIO, max_chars: int) -> Iterator[Record]:
    for number in itertools.count(1):
        line, where = text.readline(max_chars + 1), f"{path}, line {number}"
        if not line:
            return
        if len(line.removesuffix("\n")) > max_chars:
            yield Record(where, _too_big(max_chars))
            while line and not line.endswith("\n"):
                line = text.readline(max_chars)
        elif line := line.strip(_BLANK):
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = BadRecord(f"the line is not valid JSON ({getattr(error, 'msg', error)})")
            yield Record(where, value)


def _values(path: Path, text: TextIO, max_chars: int) -> Iterator[Record]:
    """Streams a JSON array, or indented objects that follow one another."""
    decode = json.JSONDecoder().raw_decode
    buffer, start, line, in_array = "", 0, 1, False
    while True:
        if len(buffer) - start <= max_chars and (more := text.read(2 * max_chars)):
            buffer, start = buffer[start:] + more, 0
        if start == len(buffer):
            require(not in_array, f"{path}, line {line}: the JSON array is never closed. Is the file cut short?")
            return
        end = _BETWEEN_RECORDS.match(buffer, start).end()  # type: ignore[union-attr]
        if end == start and buffer[start] == "[]"[in_array]:
            in_array, end = not in_array, start + 1
        elif end == start:
            try:
                value, end = decode(buffer, start)
            except (ValueError, RecursionError) as error:
                # Nothing marks where the next record begins, so this can't be skipped as a line can.
                raise UserError(
                    f"{path}, line {line}: the record is not valid JSON ({getattr(error, 'msg', error)}), or is "
                    f"longer than data.max_record_chars={max_chars}. Mend it; only JSON Lines can skip one."
                ) from error
            yield Record(f"{path}, line {line}", value if end - start <= max_chars else _too_big(max_chars))
        line, start = line + buffer.count("\n", start, end), end
