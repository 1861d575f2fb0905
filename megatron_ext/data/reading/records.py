"""Reads files and hub datasets as records, each with its file and line."""

import io
import json
import lzma
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from megatron_ext.data.config import Source
from megatron_ext.data.reading.fields import Names
from megatron_ext.data.reading.folders import COMPRESSIONS, files_of, format_of
from megatron_ext.data.reading.spreadsheets import read_sheet
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import content_digest, digest
from megatron_ext.monitoring.progress import progress

# Concatenating files that each begin with a byte order mark leaves one at the start of a line.
_BLANK = " \t\r\n\ufeff"
_OPENS_ARRAY_OR_INDENTED = re.compile(r'\[\s*([\[\]{"]|$)|\{\n')
_BEFORE_LOGGED_JSON = re.compile(r'(\[[^\[\]{}"]*\]\s*)+(?=\{)')
"""Matches what a logger puts before a record, as SGLang's does with the time in brackets."""
_DATED = re.compile(r"\[?\d{4}-\d\d-\d\d")
_BETWEEN_RECORDS = re.compile(f"[,{_BLANK}]*")
_OPENS_JSON = re.compile(r'(\[\s*)?\{\s*"')
_JSON = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
_MOST_READ = 1 << 27
"""The most characters to read at once. `read` allocates all that it is asked for, however short the file is."""
MOST_INLINE_CHARS = 128_000_000
"""The limit on one record's base64 images, in characters. They don't count towards `data.max_record_chars`."""
_BASE64_IMAGE = re.compile(r'(?:;base64,|"(?:iVBORw0KGgo|\\?/9j\\?/|R0lGOD|UklGR))')
_HOLD_IMAGES = {"url", "image_url", "image", "images", "data", "bytes"}
CALL_LOG_FIELD = "megatron_eagle_call"
"""The first field of each record that `serve` logs. It has the format's version."""
_DEEPEST = 100
_TOO_DEEP = f"lists and objects nest more than {_DEEPEST} levels deep"
_SHEETS = "Save it as CSV in UTF-8"
_UNPACK = "Unpack it, or compress each file with gzip or zstd"
_NO_SCRIPTS = "No script is run: give the files that it makes, such as those of the hub's refs/convert/parquet branch"
_UNREAD = dict.fromkeys([".xlsx", ".xls", ".ods"], _SHEETS) | dict.fromkeys([".zip", ".tar", ".tgz"], _UNPACK)
_UNREAD[".py"] = _NO_SCRIPTS


class BadRecord(UserError):
    """One record can't be used. The others may be fine."""


class PlainLine(BadRecord):
    """A line is prose and not JSON, as most lines of a server's own log are."""


@dataclass(frozen=True)
class Record:
    """One line, row or array item of a source."""

    where: str
    value: Any
    """The record's contents, or a `BadRecord` that says why they can't be read."""
    names: Names = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """Notes on anything that was left out while the record was read."""
    first: bool = False
    """True for a file's first record. If that one is broken, the whole file may be, so skipping is not suggested."""
    is_half: bool = False
    """True for a batch request without its result, or a batch result without its request."""
    origins: tuple[tuple[int, int], ...] = ()
    """The record's (file number, position) pairs, if its reader assigns them.

    A batch call has two: its request's and its result's.
    """

    @property
    def folder(self) -> Path | None:
        """The folder of the record's file, or None for a hub dataset."""
        file = Path(self.where.rpartition(", ")[0])
        return file.parent if file.is_file() else None


def decode_json(text: str) -> Any:
    """Parses JSON text. Raises `ValueError` if it is invalid, and `BadRecord` if it nests too deeply for the recursive
    code that reads it later.
    """
    try:
        value = _JSON.decode(text)
    except RecursionError as error:
        raise BadRecord(_TOO_DEEP) from error
    if text.count("[") + text.count("{") > _DEEPEST and _nests_too_deep(value):
        raise BadRecord(_TOO_DEEP)
    return value


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def read_records(source: Source, max_chars: int) -> Iterator[Record]:
    files = files_of(source)
    for path in files:
        yield from read_file(path, source.fields, max_chars)
    if not files:
        yield from _with_names(_table(source.path, _undecoded(_hub_dataset(source)), max_chars), source.fields)


def read_file(path: Path, names: Names, max_chars: int) -> Iterator[Record]:
    """Yields a file's records. If the file can't be read, the `UserError` has the system's or the library's error as
    its cause.
    """
    return _with_names(_file(path, names, max_chars), names)


def _with_names(records: Iterable[Record], names: Names) -> Iterator[Record]:
    return (replace(record, names=names, first=index == 0) for index, record in enumerate(records))


@progress("hashing the data")
def source_digest(source: Source, memo: Path) -> str:
    """Returns a digest that changes whenever the source's records do."""
    paths = files_of(source)
    contents = content_digest(paths, memo) if paths else digest(_hub_dataset(source)._fingerprint)
    by_name = [kind for kind in map(format_of, paths) if kind in (".csv", ".tsv", ".txt")]
    return digest([contents, by_name, source.fields]) if by_name or source.fields else contents


@progress("fetching a dataset from the hub")
def _hub_dataset(source: Source) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.path, source.subset, split=source.split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        require("scripts are no longer" not in str(error), f"{source.path} is made by a script. {_NO_SCRIPTS}.")
        raise UserError(
            f"{source.path} is no file, and the hub gave no dataset with split {source.split} and subset "
            f"{source.subset}: {one_line(error)} Check the name, data.split and data.subset."
        ) from error


def _undecoded(dataset: Any) -> Any:
    """Turns off the decoding of media columns.

    Otherwise `datasets` would open any path or URL in an image, audio or video cell.
    """
    features = list(dataset.info.features.values())  # `dataset.features` is a copy.
    while features:
        feature = features.pop()
        if isinstance(feature, dict | list):
            features += feature.values() if isinstance(feature, dict) else feature
        elif hasattr(feature, "feature"):
            features.append(feature.feature)
        elif hasattr(feature, "embed_storage") and hasattr(feature, "decode"):
            feature.decode = False
    return dataset


def _file(path: Path, names: Names, max_chars: int) -> Iterator[Record]:
    kind = format_of(path)
    require(kind not in _UNREAD, f"{path} is a {kind} file, which can't be read as it is. {_UNREAD.get(kind)}.")
    try:
        if kind == ".parquet":
            yield from _table(str(path), _parquet(path), max_chars)
        elif kind == ".arrow":
            import datasets

            yield from _table(str(path), _undecoded(datasets.Dataset.from_file(str(path))), max_chars)
        else:
            yield from _text(path, names, max_chars)
    except (OSError, ValueError, EOFError, lzma.LZMAError) as error:
        raise UserError(f"{path} can't be read: {one_line(error)}. Save or download it again.") from error


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=1 << 20) as file:
        has_bytes = "binary" in file.schema_arrow.to_string(show_schema_metadata=False)
        for batch in file.iter_batches(8 if has_bytes else 256):
            yield from batch.to_pylist()


def _table(name: str, table: Iterable[dict[str, Any]], max_chars: int) -> Iterator[Record]:
    for number, cells in enumerate(table, 1):
        fits = len(str(_without_images(cells))) <= max_chars
        value = dict.fromkeys(cells) | _without_gaps(cells) if fits else _too_big(max_chars)
        yield Record(f"{name}, row {number}", value)


def _without_images(value: Any, key: str = "") -> Any:
    """Returns the value without its inline images, which don't count towards `data.max_record_chars`."""
    if isinstance(value, dict):
        return {name: _without_images(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_images(item, key) for item in value] if value and type(value[0]) is not int else value
    is_image = key in _HOLD_IMAGES and isinstance(value, str) and _BASE64_IMAGE.search(f'"{value[:64]}')
    return "" if is_image or isinstance(value, bytes) else value


def _within_limit(value: Any, chars: int, max_chars: int) -> Any:
    """Returns `value`, which was parsed from `chars` characters, or a `BadRecord` if it is over the limit."""
    if chars <= max_chars or isinstance(value, BadRecord):
        return value
    return value if len(json.dumps(_without_images(value), ensure_ascii=False)) <= max_chars else _too_big(max_chars)


def _without_gaps(value: Any) -> Any:
    """Drops null and NaN fields.

    A table gives every object in a column the keys of them all, so one tool would otherwise gain another's parameters.
    """
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _without_gaps(item)) is not None}
    if isinstance(value, list):
        return [_without_gaps(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _too_big(max_chars: int) -> BadRecord:
    return BadRecord(f"the record is longer than data.max_record_chars={max_chars}")


def open_text(path: Path) -> TextIO:
    """Opens a text file, which may be compressed.

    Bytes that aren't UTF-8 become surrogates, so that they can be refused later with their record's line.
    """
    stream = io.BufferedReader(_decompressed(path), 1 << 16)
    # A log that was truncated while its writer had it open begins with a NUL for each byte that it lost.
    while (ahead := stream.peek()).startswith(b"\0"):
        stream.read(len(ahead) - len(ahead.lstrip(b"\0")))
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _decompressed(path: Path) -> Any:
    import pyarrow

    compression = COMPRESSIONS.get(path.suffix.lower())
    return lzma.open(path) if compression == "xz" else pyarrow.input_stream(path.open("rb"), compression=compression)


def _text(path: Path, names: Names, max_chars: int) -> Iterator[Record]:
    with open_text(path) as text:
        head = text.read(4096).lstrip(_BLANK)
    require("\0" not in head[:8], f"{path} is not UTF-8 text (UTF-16, or compressed?). Save it as UTF-8.")
    named = format_of(path)
    kind = ".json" if _OPENS_JSON.match(head) else named
    with open_text(path) as text:
        if kind in (".csv", ".tsv") and head:
            values = _sheet_values(path, text, names, max_chars)
        elif kind != ".txt" and _OPENS_ARRAY_OR_INDENTED.match(head):
            values = _json_values(path, text, max_chars)
        else:
            values = _line_values(text, ".log" if named == ".log" else kind, max_chars)
        for line, value in values:
            yield Record(f"{path}, line {line}", value)


def _lines(text: TextIO, max_chars: int, image_chars: int = 0) -> Iterator[str | None]:
    """Yields each line, or None for one that is too long, which is never held in memory whole.

    A line with base64 images may have `image_chars` more characters.
    """
    while line := text.readline(max_chars + 1):
        fits = len(line.removesuffix("\n")) <= max_chars
        if not fits and image_chars and _BASE64_IMAGE.search(line):
            line += text.readline(image_chars)
            fits = len(line.removesuffix("\n")) <= max_chars + image_chars
        yield line if fits else None
        while not fits and line and not line.endswith("\n"):
            line = text.readline(max_chars)


def _line_values(text: TextIO, kind: str, max_chars: int) -> Iterator[tuple[int, Any]]:
    is_call_log = False
    for number, line in enumerate(_lines(text, max_chars, 0 if kind == ".txt" else MOST_INLINE_CHARS), 1):
        if line is None:
            yield number, _too_big(max_chars)
        elif stripped := line.strip(f"{_BLANK}\0"):
            value = {"prompt": stripped} if kind == ".txt" else _json_line(stripped, kind)
            is_call_log = is_call_log or line.startswith(f'{{"{CALL_LOG_FIELD}"')
            if is_call_log and isinstance(value, BadRecord) and not line.endswith("\n"):
                return  # The server is still writing this line, or was killed as it did.
            yield number, _within_limit(value, len(stripped), max_chars)


def _sheet_values(path: Path, text: TextIO, names: Names, max_chars: int) -> Iterator[tuple[int, Any]]:
    def lines() -> Iterator[str]:
        for number, line in enumerate(_lines(text, max_chars), 1):
            if line is None:  # The line may have opened a quote, so the start of the next row is unknown.
                raise UserError(f"{path}, line {number}: {_too_big(max_chars)}. Raise that, or remove the row.")
            yield line

    for line, cells in read_sheet(path, lines(), names):
        if isinstance(cells, str):
            yield line, BadRecord(cells)
        else:
            yield line, cells if sum(len(cell or "") for cell in cells.values()) <= max_chars else _too_big(max_chars)


def _json_line(line: str, kind: str) -> Any:
    if prefix := _BEFORE_LOGGED_JSON.match(line):
        line = line[prefix.end() :]
    try:
        return decode_json(line)
    except BadRecord as error:
        return error
    except ValueError as error:
        hint = "" if "json" in kind else "; a file of plain prompts is named .txt, and a table .csv or .tsv"
        is_prose = _DATED.match(line) if "json" in kind else not line.startswith("{")
        problem = f"the line is not valid JSON ({getattr(error, 'msg', error)}){hint}"
        return PlainLine(problem) if is_prose else BadRecord(problem)


def _json_values(path: Path, text: TextIO, max_chars: int) -> Iterator[tuple[int, Any]]:
    """Streams a JSON array, or indented objects that follow one another."""
    buffer, start, line, in_array = "", 0, 1, False
    while True:
        if len(buffer) - start <= max_chars and (more := text.read(min(2 * max_chars, _MOST_READ))):
            buffer, start = buffer[start:] + more, 0
        if start == len(buffer):
            require(not in_array, f"{path}, line {line}: the JSON array is never closed. Is the file cut short?")
            return
        end = _BETWEEN_RECORDS.match(buffer, start).end()  # type: ignore[union-attr]
        if end == start and buffer[start] == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
        elif end == start:
            try:
                value, end = _JSON.raw_decode(buffer, start)
            except RecursionError as error:
                raise UserError(f"{path}, line {line}: {_TOO_DEEP}. Fix it; only JSON Lines can skip one.") from error
            except ValueError as error:
                held = len(buffer) - start
                may_go_on = held <= max_chars + MOST_INLINE_CHARS and _BASE64_IMAGE.search(buffer, start)
                if may_go_on and (more := text.read(held)):
                    buffer, start = buffer[start:] + more, 0
                    continue
                # The start of the next record is unknown, so this one can't be skipped as a line of JSON Lines can.
                raise UserError(
                    f"{path}, line {line}: the record is not valid JSON ({getattr(error, 'msg', error)}), or is "
                    f"longer than data.max_record_chars={max_chars}. Fix it; only JSON Lines can skip one."
                ) from error
            value = BadRecord(_TOO_DEEP) if _nests_too_deep(value) else value
            yield line, _within_limit(value, end - start, max_chars)
        line, start = line + buffer.count("\n", start, end), end
