"""Reports what was left out of the sources: skipped files, and ignored parts of records."""

from collections.abc import Iterable, Mapping, Sequence

from megatron_ext.data.config import Source
from megatron_ext.data.reading.folders import list_source
from megatron_ext.errors import printable

_MOST_NAMED = 200
_OTHERS = "further ones"


def tally(counts: dict[str, int], notes: Iterable[str]) -> None:
    """Adds one record's notes to `counts`.

    The number of distinct notes is capped, so that records with unique keys can't make the counts as large as the data.
    """
    for note in sorted(notes):
        name = note if note in counts or len(counts) < _MOST_NAMED else _OTHERS
        counts[name] = counts.get(name, 0) + 1


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,} record{'s' * (count > 1)})" for name, count in counts.items())


def listed(names: Sequence[object]) -> str:
    """Joins the names with commas. In a very long list, a count stands for the rest."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more


def describe(counts: Mapping[str, int], sources: Sequence[Source]) -> list[str]:
    lines = [line for source in sources for line in _skipped_files(source)]
    if counts:
        hint = " data.fields can name a field to read." if any(note.startswith("the field") for note in counts) else ""
        lines.append(f"Ignored {counted(counts)}.{hint}")
    return [printable(line) for line in lines]


def _skipped_files(source: Source) -> list[str]:
    listing, lines = list_source(source), []
    listing.keep(lambda path: path.stat().st_size, "empty")
    if listing.only_split:
        lines.append(f"{source.path} has no split {source.split}, so its only one, {listing.only_split}, is read.")
    for reason, paths in listing.skipped.items():
        lines.append(f"Skipped {listed(paths)} ({reason}).")
    return lines
