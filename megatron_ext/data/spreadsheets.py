"""CSV and TSV as people export them: with any usual delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.data.fields import IN_RECORD, REQUESTS, SHAPES, Names, plain
from megatron_ext.data.folders import format_of
from megatron_ext.errors import UserError, require

_TITLE_LINES = 20
_NO_DELIMITER = "\x1f"  # With one column, a comma is text.
_NAN = ("nan", "NaN")


@dataclass(frozen=True)
class Row:
    """One row of a spreadsheet."""

    line: int
    cells: dict[str, str | None] = field(default_factory=dict)
    """By column. An empty one is None."""
    notes: tuple[str, ...] = ()
    problem: str = ""


def read_rows(path: Path, lines: Iterator[str], names: Names, max_chars: int) -> Iterator[Row]:
    head = list(itertools.islice(lines, _TITLE_LINES + 1))
    if not "".join(head).strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(max_chars, 2**31 - 1)))
    above, delimiter = _find_header(path, head, names)
    reader = csv.reader(
        itertools.chain(head[above:], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in head[above],
        strict=True,
    )
    header = [name.strip() for name in next(reader)]
    columns = [
        f"{name or 'column'} {n + 1}" if not name or name in header[:n] else name for n, name in enumerate(header)
    ]
    titled = any(line.strip(f"{delimiter} \n") and not line.startswith("sep=") for line in head[:above])
    notes = [f"the lines above the header of {path}"] if titled else []
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"a quote in lines {line} to {above + reader.line_num} is not closed or not doubled ({error})"
            # Nothing says how many rows it has taken in, so it can't be skipped as one record.
            require(above + reader.line_num == line, f"{path}, line {line}: {problem}. Mend it.")
            yield Row(line, problem=problem)
            continue
        if cells is None:
            return
        require(
            format_of(path) != ".tsv" or not any(map(_holds_rows, cells)),
            f"{path}, line {line}: a quote makes one row of lines {line} to {above + reader.line_num}, which look like "
            "rows of their own. Remove the quote. If they are one row, name the file .csv, which may have tabs too.",
        )
        # Files that were joined repeat their header, and one that was copied from a page ends in a code fence.
        if _filled(cells) and [cell.strip(" \ufeff") for cell in cells] not in (header, ["```"]):
            yield _row(line, columns, cells, notes)
            notes = []


def _holds_rows(cell: str) -> bool:
    """Some programs quote a TSV's cells, and others write a quote as it is, which then takes in the next rows."""
    lines = [line.lstrip() for line in cell.split("\n") if line.strip()]
    return len(lines) > 1 and sum("\t" in line for line in lines) >= len(lines) - 1


def _row(line: int, columns: list[str], cells: list[str], notes: list[str]) -> Row:
    if _filled(cells[len(columns) :]):
        return Row(
            line, problem=f"the row has {len(cells)} cells for {len(columns)} columns; quote a cell's delimiters"
        )
    if any(cell in _NAN for cell in cells):
        notes = [*notes, "a cell that says NaN"]
    values = [cell if cell.strip() and cell not in _NAN else None for cell in cells[: len(columns)]]
    return Row(line, dict(itertools.zip_longest(columns, values)), tuple(notes))


def _find_header(path: Path, head: list[str], names: Names) -> tuple[int, str]:
    """The index of the first line that names a column to read and stands under no full row, and its delimiter."""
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
    return [plain(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))]


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
