"""A conversation as a server was asked for it: with its temperature."""

from dataclasses import dataclass

from megatron_ext.data.config import ImageRules
from megatron_ext.data.reading.messages import Conversation, is_answer
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.requests import open_record
from megatron_ext.data.reading.shapes import parse

_HOTTEST = 100


@dataclass(frozen=True)
class Call:
    """One record of a log."""

    conversation: Conversation
    temperature: float | None
    """None if the record is no request to a server, and names none."""

    @property
    def has_answer(self) -> bool:
        messages = self.conversation.messages
        return not messages or any(is_answer(message.get("regenerated", message)) for message in messages)


def read_call(record: Record, notes: set[str], rules: ImageRules, default: float | None) -> Call:
    """A request that names no temperature was served at the `default`."""
    conversation = parse(record, notes, rules)
    opened = open_record(record, set())
    is_request = opened.has_request or conversation.logged
    given = opened.fields.get("temperature", "")
    if given == "":
        return Call(conversation, default if is_request else None)
    problem = BadRecord(f"its temperature is {given!r:.40}, and must be a number from 0 to {_HOTTEST}")
    try:
        temperature = float(given)  # A table keeps it as text.
    except (TypeError, ValueError) as error:
        raise problem from error
    if not 0 <= temperature <= _HOTTEST:
        raise problem
    return Call(conversation, temperature)
