"""Reads a run's sources as one stream of records, in which each batch request has met its result."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from megatron_ext.data.config import Source
from megatron_ext.data.reading.fields import IN_RECORD, REQUESTS, RESPONSES, SHAPES, renamed
from megatron_ext.data.reading.logs import take_reply
from megatron_ext.data.reading.records import BadRecord, Record, read_records
from megatron_ext.errors import UserError, require

_SCHEMA = """
create table requests (source integer, scope integer, custom_id text, place text, half text);
create table results (source integer, scope integer, custom_id text, place text, half text, failed integer);
"""
# A source that has both halves is a batch of its own, so several may use the same ids. The rest are one batch.
_INDEX = """
create temp table whole as select source from requests intersect select source from results;
update requests set scope = source where source in whole;
update results set scope = source where source in whole;
create index request_ids on requests (scope, custom_id);
create index result_ids on results (scope, custom_id, failed);
"""
_UNASKED = """
select source, custom_id, place from results where not exists
(select 1 from requests where requests.scope = results.scope and requests.custom_id = results.custom_id)
"""
_ONE_A_SOURCE = "put each batch's input and output in a folder of their own, and list the folders"


def read_sources(
    sources: Sequence[Source],
    max_chars: int,
    poll: Callable[[], None] = lambda: None,
    read: Callable[[Source, int], Iterator[Record]] = read_records,
) -> Iterator[tuple[int, Record]]:
    """Gives each record with its source's index. Batches come last, in the order of their requests.

    `poll` is called now and then, even while nothing can be given yet.
    """
    # The halves of batches wait in a temporary file, which SQLite removes even if the process is killed.
    with closing(sqlite3.connect("", check_same_thread=False)) as halves:
        try:
            halves.executescript(_SCHEMA)
            for index, source in enumerate(sources):
                for count, record in enumerate(read(source, max_chars), 1):
                    if count % 1024 == 0:
                        poll()
                    if not _set_aside(halves, index, record):
                        yield index, record
            halves.executescript(_INDEX)
            yield from _joined(halves, sources)
        except sqlite3.OperationalError as error:
            raise UserError(
                f"Batch requests and results can't be joined: {error}. Set TMPDIR to a folder with room for them."
            ) from error


def require_most_usable(skipped: int, total: int, first: Sequence[str]) -> None:
    require(
        2 * skipped <= total,
        f"data.on_bad_record=skip would skip {skipped:,} of {total:,} records, beginning with {''.join(first)}. "
        "Mend them, or remove them from the data.",
    )


def _set_aside(halves: sqlite3.Connection, source: int, record: Record) -> bool:
    if not isinstance(record.value, dict) or not ("custom_id" in record.value or record.names.get("custom_id")):
        return False
    half = {name: value for name, value in renamed(record.value, record.names, set()).items() if value is not None}
    asks = any(name in half for name in (*REQUESTS, *SHAPES))
    answers = any(name in half for name in (*RESPONSES, "error"))
    if "custom_id" not in half or asks == answers or (asks and not any(name in half for name in REQUESTS)):
        return False
    # As JSON, since SQLite takes no text that isn't valid UTF-8.
    values = [source, json.dumps(str(half["custom_id"])), json.dumps(record.where), json.dumps(half, default=str)]
    if asks:
        halves.execute("insert into requests values (?, -1, ?, ?, ?)", values)
    else:
        halves.execute("insert into results values (?, -1, ?, ?, ?, ?)", [*values, _failed(half)])
    return True


def _failed(result: dict[str, Any]) -> bool:
    try:
        reply = take_reply(dict(result), True, set())
    except BadRecord:  # It is refused once it has met its request.
        return False
    return not reply.items if reply else "error" in result


def _joined(halves: sqlite3.Connection, sources: Sequence[Source]) -> Iterator[tuple[int, Record]]:
    answered = {scope for (scope,) in halves.execute("select distinct scope from results")}
    first = True
    for number, source, scope, custom_id, place, half in halves.execute("select rowid, * from requests"):
        value, notes = _join(halves, number, (scope, custom_id), half) if scope in answered else (json.loads(half), ())
        if value is not None:
            yield source, Record(json.loads(place), value, _in_messages(sources[source]), notes, first)
            first = False
    for source, custom_id, place in halves.execute(_UNASKED):
        problem = f"it is a batch's result, and no request has its custom_id {custom_id}; give the batch's input too"
        yield source, Record(json.loads(place), BadRecord(problem), first=first)


def _join(halves: sqlite3.Connection, number: int, key: tuple[int, str], half: str) -> tuple[Any, tuple[str, ...]]:
    """The request with its result, or a `BadRecord`, or None for a request that was sent again; and any notes."""
    same_id = "where scope = ? and custom_id = ?"
    earliest, place, earliest_half = halves.execute(
        f"select rowid, place, half from requests {same_id} order by rowid limit 1", key
    ).fetchone()
    if number == earliest:
        rival = halves.execute(f"select place from requests {same_id} and half != ? limit 1", [*key, half]).fetchone()
    elif half == earliest_half:
        return None, ()
    else:
        rival = [place]
    if rival:
        return BadRecord(f"another request, at {json.loads(rival[0])}, has its custom_id {key[1]}; {_ONE_A_SOURCE}"), ()
    results = halves.execute(
        f"select distinct failed, half from results {same_id} order by failed limit 2", key
    ).fetchall()
    if not results:
        return json.loads(half), ("a batch request that has no result",)
    if [failed for failed, _ in results] == [False, False]:
        return BadRecord(f"two different results have its custom_id {key[1]}; {_ONE_A_SOURCE}"), ()
    return json.loads(half) | json.loads(results[0][1]), ()


def _in_messages(source: Source) -> dict[str, str | None]:
    """A joined record's own fields have our names already."""
    return {ours: theirs for ours, theirs in source.fields.items() if ours not in IN_RECORD}
