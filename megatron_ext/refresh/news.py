"""Checks, without loading the target, whether the logs hold anything new for a refresh."""

import logging
from collections.abc import Collection

from megatron_ext.config import Config
from megatron_ext.data.config import Source
from megatron_ext.data.reading.messages import NotACall
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.shapes import models_of, parse, parse_without_reading
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.logs import Logs
from megatron_ext.settings.logs import with_default_logs

logger = logging.getLogger(__name__)


def with_served_logs(config: Config) -> Config:
    return with_default_logs(config, Home(config.folder).logs)


def log_sources(config: Config) -> list[Source]:
    return [*config.data.train_sources(), *config.prompt_sources()]


def has_news(config: Config, logs: Logs, known_models: Collection[str] = ()) -> bool:
    """Returns whether the logs have a new call.

    If they don't, they have been read to the end, and what was skipped has been logged.
    """
    wanted, not_calls = set(config.data.models() or known_models), 0
    for _, record in read_sources(log_sources(config), config.data.max_record_chars, read=logs.unread):
        if logs.is_retry(record):
            if _is_usable_now(config, record, wanted):
                return True
            logs.put_back(record)
        elif _may_be_a_call(record):
            return True
        else:
            not_calls += 1
    logs.log_omissions()
    if not_calls:
        logger.info("Passed over %d records, each of which is %s.", not_calls, NotACall.REASON)
    return False


def _may_be_a_call(record: Record) -> bool:
    """Returns whether the record may be a call. A broken record may be one."""
    try:
        parse_without_reading(record, set())
    except BadRecord as error:
        return not isinstance(error, NotACall)
    return True


def _is_usable_now(config: Config, record: Record, wanted: set[str]) -> bool:
    try:
        parse(record, set(), config.data.image_rules)
    except BadRecord:
        return False
    return not record.is_half and (not wanted or models_of(record) <= wanted)
