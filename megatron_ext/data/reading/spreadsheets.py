"""Reads CSV and TSV files as people export them: with any common delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_ext.data.reading.fields import IN_RECORD, REQUESTS, SHAPES, Names, plain
from megatron_ext.data.reading.folders import format_of
from megatron_ext.errors import UserError, require

_TITLE_LINES = 20
_NO_DELIMITER = "\x1f"  # In a file with one column, a comma is part of the text.
_EMPTY = ("", "nan", "NaN")
_LONGEST_CELL = 2**31 - 1


def read_sheet(path: Path, lines: Iterator[str], names: Names) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    """Yields each row's line number, with its cells by column name or a message that says what is wrong with it."""
    csv.field_size_limit(_LONGEST_CELL)
    head = list(itertools.islice(lines, _TITLE_LINES + 1))
    above, delimiter = _find_header(path, head, names)
    spaced = f"{delimiter} " in head[above]
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header = [name.strip() for name in next(reader)]
    title = "".join(line for line in head[:above] if line.strip(f"{delimiter} \n") and not line.startswith("sep="))
    unread = {"the lines above the header": title}
    while True:
        first = above + reader.line_num + 1
        try:
            cells = next(reader)
            if format_of(path) == ".tsv" and any(map(_holds_records, cells)):
                raise csv.Error("they look like records of their own; if they are one, name the file .csv")
        except StopIteration:
            return
        except csv.Error as error:
            last = above + reader.line_num
            problem = f"a quote in lines {first} to {last} is not closed or not doubled ({error})"
            # An open quote that spans lines may have swallowed any number of records, so it can't be skipped.
            require(first == last, f"{path}, line {first}: {problem}. Fix it.")
            yield first, problem
            continue
        # Files that were concatenated repeat their header.
        is_header = [cell.strip(" \ufeff") for cell in cells] == header
        if _filled(cells[len(header) :]):
            yield first, f"the row has {len(cells)} cells for {len(header)} columns; quote a cell's delimiters"
        elif [cell.strip() for cell in cells] == ["```"]:
            yield first, "the line is a Markdown code fence, and not a row"
        elif _filled(cells) and not is_header:
            yield first, _by_column(header, cells) | unread
            unread = {}


def _holds_records(cell: str) -> bool:
    """Returns whether a TSV cell seems to contain whole rows.

    Some programs quote a TSV's cells, and others write a quote as plain text, which then swallows the rows after it.
    """
    lines = [line.lstrip() for line in cell.split("\n") if line.strip()]
    return len(lines) > 1 and sum("\t" in line for line in lines) >= len(lines) - 1


def _by_column(header: list[str], cells: list[str]) -> dict[str, str | None]:
    """Maps column names to cells. If two columns have the same name, the second gets its number appended."""
    columns: dict[str, str | None] = {}
    for number, (name, cell) in enumerate(itertools.zip_longest(header, cells, fillvalue=""), 1):
        key = name if name and name not in columns else f"{name or 'column'} {number}"
        columns[key] = None if cell.strip() in _EMPTY else cell
    return columns


def _find_header(path: Path, head: list[str], names: Names) -> tuple[int, str]:
    """Returns the header's line index and its delimiter.

    The header is the first line that names a known column and doesn't follow a full row.
    """
    opening = {*SHAPES, *REQUESTS, "custom_id"}
    opening |= {plain(theirs) for ours, theirs in names.items() if theirs and ours in opening}
    known = IN_RECORD | opening
    for index, line in enumerate(head):
        splits = {delimiter: _names(line, delimiter) for delimiter in ",\t;|"}
        delimiter = max(splits, key=lambda delimiter: len(known.intersection(splits[delimiter])))
        found = splits[delimiter]
        before = _names(head[index - 1], delimiter) if index else []
        if opening.intersection(found) and _filled(before) < max(_filled(found), 2):
            return index, delimiter if len(found) > 1 else _NO_DELIMITER
    raise UserError(
        f"{path} has no header that names a column to read: it begins {''.join(head).strip()[:80]!r}. Put names such "
        "as prompt and completion in its first row, or give its own, as in +data.fields.prompt=COLUMN."
    )


def _names(line: str, delimiter: str) -> list[str]:
    return [plain(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
