"""Keeps a server's totals for each day and draft, in a file of the home's `served` folder."""

import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from .counters import Counts

FOLDER = "served"
FORMAT_VERSION = 1


@dataclass
class Days:
    """The totals by date in UTC and by the draft's version, which is None outside a home's `versions`."""

    totals: dict[tuple[date, int | None], Counts] = field(default_factory=dict)

    @classmethod
    def stored(cls, rows: list[dict[str, Any]]) -> "Days":
        days = cls()
        for row in rows:
            counts = Counts(**{name: int(count) for name, count in row["counts"].items()})
            days.add(counts, row["draft"] and int(row["draft"]), date.fromisoformat(row["date"]))
        return days

    def add(self, counts: Counts, version: int | None, day: date | None = None) -> None:
        key = day or date(*time.gmtime()[:3]), version
        self.totals[key] = self.totals.get(key, Counts()) + counts

    def write(self, path: Path, **more: Any) -> None:
        """Replaces the file in one rename. It has only this writer, so replicas can share a home."""
        rows = [
            {"date": str(day), "draft": draft, "counts": asdict(counts)} for (day, draft), counts in self.totals.items()
        ]
        path.parent.mkdir(exist_ok=True)
        staged = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            staged.write_text(json.dumps({"version": FORMAT_VERSION, "days": rows, **more}) + "\n")
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
