"""Joins the requests of batch jobs with their results, which may be in other files and in another order."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from megatron_ext.data.config import Source
from megatron_ext.data.reading.fields import IN_RECORD, REQUESTS, RESPONSES, SHAPES, renamed
from megatron_ext.data.reading.logs import take_reply
from megatron_ext.data.reading.records import BadRecord, Record

_SCHEMA = """
create table halves (
    source integer, scope text, custom_id text, asks integer, failed integer, place text, origins text, half text
)
"""
_MOVE_UNPAIRED = """
update halves set scope = :parent where scope = :scope and not exists (
    select 1 from halves as other
    where other.scope = :scope and other.custom_id = halves.custom_id and other.asks != halves.asks
)
"""
_UNASKED = """
select source, custom_id, place, origins from halves where not asks and not exists (
    select 1 from halves as other where other.scope = halves.scope and other.custom_id = halves.custom_id and other.asks
)
"""
_ALL_SOURCES = ""
_ONE_A_FOLDER = "put each batch's input and output in a folder of their own"


class _Half(NamedTuple):
    """A batch request or result. Each field is stored as JSON, since SQLite takes only valid UTF-8 text."""

    place: str
    origins: str
    half: str


class Batches:
    """Holds batch requests and results in a temporary file, which SQLite removes even if the process is killed.

    Each request or result is one "half" of a call. Different jobs often use the same ids, so a half is paired within
    its `scope`: the nearest folder that also holds the other half.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._folders = sources, set[tuple[int, PurePath]]()
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute(_SCHEMA)

    def set_aside(self, source: int, record: Record) -> bool:
        """Stores the record if it is a batch request or result, and returns whether it was."""
        if not isinstance(record.value, dict) or not ("custom_id" in record.value or record.names.get("custom_id")):
            return False
        half = {name: value for name, value in renamed(record.value, record.names, set()).items() if value is not None}
        asks = any(name in half for name in (*REQUESTS, *SHAPES))
        answers = any(name in half for name in (*RESPONSES, "error"))
        if "custom_id" not in half or asks == answers or (asks and not any(name in half for name in REQUESTS)):
            return False
        folder = PurePath(record.where.rpartition(", ")[0]).parent
        self._folders.add((source, folder))
        stored = _Half(json.dumps(record.where), json.dumps(record.origins), json.dumps(half, default=str))
        keys = [source, _scope(source, folder), json.dumps(str(half["custom_id"])), asks, not asks and _failed(half)]
        self._table.execute("insert into halves values (?, ?, ?, ?, ?, ?, ?, ?)", [*keys, *stored])
        return True

    def joined(self) -> Iterator[tuple[int, Record]]:
        """Yields each request joined to its result, then each result that has no request, with the source's index."""
        answered, first = self._resolve_scopes(), True
        requests = "select rowid, source, scope, custom_id, place, origins, half from halves where asks order by rowid"
        for number, source, scope, custom_id, *stored in self._table.execute(requests):
            if record := self._join(number, (scope, custom_id), _Half(*stored)):
                notes = ("a batch request that has no result",) if record.is_half and scope in answered else ()
                yield source, replace(record, names=_in_messages(self._sources[source]), notes=notes, first=first)
                first = False
        for source, custom_id, place, origins in self._table.execute(_UNASKED):
            problem = f"it is a batch's result, and no request has its custom_id {custom_id}"
            error = BadRecord(f"{problem}; give the batch's input too")
            yield source, Record(json.loads(place), error, first=first, is_half=True, origins=_origins(origins))

    def close(self) -> None:
        self._table.close()

    def _resolve_scopes(self) -> set[str]:
        """Moves each unpaired half up, folder by folder. Returns the scopes in which a request should have a result."""
        self._table.execute("create index ids on halves (scope, custom_id, asks, failed)")
        folders = {(source, outer) for source, folder in self._folders for outer in (folder, *folder.parents)}
        # A source that has both requests and results is paired within itself. The other sources form one batch.
        both = "select source from halves group by source having min(asks) != max(asks)"
        whole = {source for (source,) in self._table.execute(both)}
        for source, folder in sorted(folders, key=lambda pair: -len(pair[1].parts)):
            outermost = str(source) if source in whole else _ALL_SOURCES
            parent = _scope(source, folder.parent) if folder.parents else outermost
            self._table.execute(_MOVE_UNPAIRED, {"scope": _scope(source, folder), "parent": parent})
        with_results = self._table.execute("select distinct scope from halves where not asks")
        return {*map(str, whole), *(scope for (scope,) in with_results)}

    def _join(self, number: int, key: tuple[str, str], request: _Half) -> Record | None:
        """Joins a request to its result. Returns None for a second copy of an answered request."""
        same_id, where = "from halves where scope = ? and custom_id = ?", json.loads(request.place)
        results = self._table.execute(
            f"select failed, half, origins {same_id} and not asks group by failed, half order by failed limit 2", key
        ).fetchall()
        if not results:
            return Record(where, json.loads(request.half), is_half=True, origins=_origins(request.origins))
        requests = self._table.execute(
            f"select min(rowid), place, half {same_id} and asks group by half order by 1 limit 2", key
        ).fetchall()
        if any(half == request.half and earliest != number for earliest, _, half in requests):
            return None
        (_, result, origins), *others = results
        value = json.loads(request.half) | json.loads(result)
        if rival := next((json.loads(place) for _, place, half in requests if half != request.half), None):
            value = BadRecord(f"another request, at {rival}, has its custom_id {key[1]}; {_ONE_A_FOLDER}")
        elif any(not failed for failed, *_ in others):
            value = BadRecord(f"two different results have its custom_id {key[1]}; {_ONE_A_FOLDER}")
        return Record(where, value, origins=_origins(request.origins, origins))


def _scope(source: int, folder: PurePath) -> str:
    return json.dumps([source, str(folder)])


def _origins(*stored: str) -> tuple[tuple[int, int], ...]:
    return tuple((file, place) for origins in stored for file, place in json.loads(origins))


def _failed(result: dict[str, Any]) -> bool:
    try:
        reply = take_reply(dict(result), True, set())
    except BadRecord:  # The error is raised later, once the result has been joined to its request.
        return False
    return not reply.items if reply else "error" in result


def _in_messages(source: Source) -> dict[str, str | None]:
    """Returns the part of `data.fields` that applies inside messages.

    A joined record's own fields have already been renamed.
    """
    return {ours: theirs for ours, theirs in source.fields.items() if ours not in IN_RECORD}
