"""Classifies each unread record: as a call of some kind, as one to leave out, or as one to wait for."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from megatron_ext.config import Config
from megatron_ext.data.reading import omissions
from megatron_ext.data.reading.calls import Call, read_call
from megatron_ext.data.reading.messages import NotACall
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import FAILED_REQUEST, models_of, parse, parse_without_reading
from megatron_ext.data.reading.skipped import Skipped
from megatron_ext.errors import require
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.marks import Fate
from megatron_ext.refresh.samples import Kind

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelNames:
    """The model names that tell the target's answers from other models' in the logs."""

    wanted: set[str]
    """The target's names. If there are none, any name counts as the target's."""
    predecessors: set[str] | None
    """The earlier target's names, if the target has just changed."""


class Sorter:
    """Sorts records into calls. It counts those that it leaves out, and puts them back into the `logs`, to be read
    again when that may help.
    """

    def __init__(self, config: Config, logs: Logs, names: ModelNames, default_temperature: float | None) -> None:
        self._config, self._logs, self._names, self._default_temperature = config, logs, names, default_temperature
        self._skipped, self._first_broken = Skipped(config.data.on_bad_record), ""
        self._records = self._taken = self._not_calls = 0
        self._models, self._other_models = Counter[str](), Counter[str]()
        self._ignored: dict[str, int] = {}

    def calls(
        self, records: Iterable[tuple[int, Record]], kind_of: Callable[[Call, bool], Kind]
    ) -> Iterator[tuple[Kind, Call, int]]:
        """Yields each call with its kind and its file's number.

        `kind_of` gets the call, and whether the target has to answer it. It may raise `BadRecord`.
        """
        answered_sources = len(self._config.data.train_sources())
        for source, record in records:
            is_prompt, is_retry = source >= answered_sources, self._logs.is_retry(record)
            if record.is_half and not is_prompt:
                self._logs.put_back(record, Fate.WAITING)
                if is_retry:
                    continue
            self._records += not is_retry
            try:
                if sorted_call := self._sorted(record, is_prompt, kind_of):
                    self._taken += 1
                    yield *sorted_call, record.origins[0][0]
            except NotACall:
                self._not_calls += 1
            except BadRecord as error:
                self._logs.put_back(record, Fate.WAITING if self._lacks_an_image(record) else Fate.LEFT_OUT)
                if not is_retry:
                    self._skipped.add(record, error)
                    self._first_broken = self._first_broken or record.where
        self._log_omissions()

    def counts(self) -> dict[str, int]:
        return {
            "broken": self._skipped.count,
            "other_models": self._other_models.total(),
            "foreign": 0,
            "not_calls": self._not_calls + sum(self._logs.plain_lines.values()),
            "unreadable_files": len(self._logs.unreadable),
        }

    def models(self, known: list[str]) -> list[str]:
        """Returns the target's names from now on. If the logs give none, the `known` ones are kept."""
        found, wanted = self._models, self._config.data.models()
        require(
            wanted or len(found) <= 1 or set(found) <= set(known),
            f"The logs have answers by several models: {omissions.counted(found)}. Set data.model to the target's "
            "name there, or to a list of its names.",
        )
        return sorted({*found, *wanted}) or known

    def fault(self) -> str | None:
        """Returns why the logs gave no call, or None. The text goes into the history, so it must not quote a record."""
        if self._taken:
            return None
        if self._other_models:
            return (
                "the new logs are foreign: their answers are by other models than the target, and this refresh's log "
                "names them. If the target has a new name, set data.model to it, and if it is another model now, set "
                "target.name"
            )
        if self._skipped.count:
            return (
                f"the new logs are corrupt: {self._skipped.count:,} of {self._records:,} records are broken, beginning "
                f"with {self._first_broken}. This refresh's log says why. Fix them or the setting, and they are read "
                "again"
            )
        return None

    def _sorted(
        self, record: Record, is_prompt: bool, kind_of: Callable[[Call, bool], Kind]
    ) -> tuple[Kind, Call] | None:
        """Returns the record's kind and call, or None if the request failed or another model answered it."""
        notes: set[str] = set()
        call = read_call(record, notes, self._config.data.image_rules, self._default_temperature)
        omissions.tally(self._ignored, notes)
        if FAILED_REQUEST in notes:
            return None
        names, predecessors = models_of(record), self._names.predecessors
        is_to_answer = is_prompt or not call.has_answer or (predecessors is not None and names <= predecessors)
        if not is_to_answer and self._names.wanted and not names <= self._names.wanted:
            self._other_models.update(names)
            self._logs.put_back(record, Fate.LEFT_OUT)
            return None
        kind = kind_of(call, is_to_answer)
        self._models.update([] if is_to_answer else names)
        return kind, call

    def _lacks_an_image(self, record: Record) -> bool:
        """Returns whether the record fails only in loading its images, which may be temporary."""
        try:
            parse_without_reading(record, set())
        except BadRecord:
            return False
        try:
            parse(record, set(), self._config.data.image_rules)
        except BadRecord:
            return True
        return False

    def _log_omissions(self) -> None:
        logger.info("The logs have %d new records.", self._records)
        self._logs.log_omissions()
        self._skipped.warn()
        if self._not_calls:
            logger.info("Passed over %d records, each of which is %s.", self._not_calls, NotACall.REASON)
        if self._other_models:
            logger.warning("Left out the answers of other models: %s.", omissions.counted(self._other_models))
        for line in omissions.describe(self._ignored, []):
            logger.warning("%s", line)
