"""Reads a logged call: its conversation and its sampling temperature."""

from dataclasses import dataclass

from megatron_ext.data.config import ImageRules
from megatron_ext.data.reading.messages import Conversation, is_answer
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.requests import open_record
from megatron_ext.data.reading.shapes import parse

_MAX_TEMPERATURE = 100


@dataclass(frozen=True)
class Call:
    """One record of a log."""

    conversation: Conversation
    temperature: float | None
    """The sampling temperature. It is None if the record is not a request to a server and gives no temperature."""

    @property
    def has_answer(self) -> bool:
        messages = self.conversation.messages
        return not messages or any(is_answer(message.get("regenerated", message)) for message in messages)


def read_call(record: Record, notes: set[str], rules: ImageRules, default: float | None) -> Call:
    """Parses a record as a call. A request that gives no temperature was served at the server's `default`."""
    conversation = parse(record, notes, rules)
    opened = open_record(record, set())
    is_request = opened.has_request or conversation.logged
    given = opened.fields.get("temperature", "")
    if given == "":
        return Call(conversation, default if is_request else None)
    problem = BadRecord(f"its temperature is {given!r:.40}, and must be a number from 0 to {_MAX_TEMPERATURE}")
    try:
        temperature = float(given)  # A table stores the number as text.
    except (TypeError, ValueError) as error:
        raise problem from error
    if not 0 <= temperature <= _MAX_TEMPERATURE:
        raise problem
    return Call(conversation, temperature)
