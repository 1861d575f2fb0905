"""Stops at a broken record or skips it, as `data.on_bad_record` says."""

import logging
from dataclasses import dataclass

from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import refusal

logger = logging.getLogger(__name__)


@dataclass
class Skipped:
    """Counts the broken records that one reader has skipped."""

    on_bad_record: str
    count: int = 0
    first: str = ""
    """The first broken record's file and line, and what is wrong with it."""

    def add(self, record: Record, error: BadRecord) -> None:
        """Counts a broken record, or raises a `UserError` if `data.on_bad_record` is `stop`."""
        if self.on_bad_record == "stop":
            raise refusal(record, error) from error
        self.count += 1
        self.first = self.first or f"{record.where}: {error}"

    def warn(self) -> None:
        if self.count:
            logger.warning("Skipped %d broken records, beginning with %s.", self.count, self.first)
