"""Our names for a record's fields, and the mapping from a file's own names to them."""

from collections.abc import Collection, Mapping
from typing import Any

CHATS = ("messages", "conversations", "conversation")
REQUESTS = ("request", "request_body", "body", "params")
RESPONSES = ("response", "response_body", "result")
ANSWERS = ("completion", "response", "output", "answer")
IMAGES = ("image", "images")
OTHER_MEDIA = ("audio", "audios", "video", "videos")
SHAPES = (*CHATS, "instruction", "turns", "prompt", "input_ids", "text", "question", "input", "request")
"""The fields that decide a record's shape. The first one that the record has wins."""

IN_RECORD = {*SHAPES, *REQUESTS, *RESPONSES, *ANSWERS, "system", "instructions", "context", "history", "custom_id"}
IN_RECORD |= {"tools", "source", "category", "finish_reason", "chat_template_kwargs", "reasoning_effort"}
IN_RECORD |= {"loss_mask", "labels", "attention_mask", "model", "temperature", *IMAGES, *OTHER_MEDIA}
DESCRIBING = {"model", "temperature", "source", "category", "finish_reason", "system", "tools"}
DESCRIBING |= {"chat_template_kwargs", "reasoning_effort"}
"""Fields that describe how a call was made. They may appear beside any logger's own fields."""
HOW_ASKED = "megatron_eagle"
"""The field in which our own records store the flags that other records imply by their shape."""
IN_MESSAGE = ("role", "content", "reasoning_content", "tool_calls", "weight")
ROLES = ("user", "assistant", "tool")

Fields = dict[str, Any]
"""A record's fields. Code that reads an optional field removes it, so that the rest can be reported as ignored."""
Names = Mapping[str, str | None]
"""`data.fields`, which maps each of our names to the file's. None means that the field is not read."""


def plain(name: str) -> str:
    return name.strip().lower()


def renamed(given: dict[str, Any], names: Names, notes: set[str]) -> dict[str, Any]:
    """Returns the record with its fields under our names. A null field stays, as None."""
    fields = dict(given)
    mapped = {ours: _take(fields, theirs) for ours, theirs in names.items() if theirs and ours in IN_RECORD}
    has_shape = any(name in fields for name in SHAPES)
    for name in [name for name in fields if name not in IN_RECORD]:
        ours = plain(name)
        if ours in IN_RECORD and ours not in fields and not (has_shape and ours in SHAPES):
            fields[ours] = fields.pop(name)
    mapped = {ours: value for ours, value in mapped.items() if value is not None}
    unread = [ours for ours, theirs in names.items() if theirs is None] + list(mapped)
    for rivals in (SHAPES, ANSWERS):  # A field that the user has named overrides our order of preference.
        if any(name in mapped for name in rivals if name != "input"):
            unread += [name for name in rivals if name != "input"]
    note_ignored({name: fields.pop(name) for name in unread if name in fields}, notes)
    return fields | mapped


def renamed_message(given: dict[str, Any], names: Names) -> dict[str, Any]:
    message = dict(given)
    for ours in IN_MESSAGE:
        if (theirs := names.get(ours)) and (value := _take(message, theirs)) is not None:
            message[ours] = value
    speaker = "role" if "role" in message else "from"
    for ours in ROLES:
        if (theirs := names.get(ours)) and plain(theirs) == plain(str(message.get(speaker))):
            return message | {speaker: ours}
    return message


def value_at(fields: dict[str, Any], path: str) -> Any:
    """Follows a path such as `answers.text.0`, and returns None if it leads nowhere."""
    return _take(dict(fields), path)


def _take(fields: dict[str, Any], path: str) -> Any:
    """Removes and returns a field, which may be at a nested path such as `answers.text.0`. Its sibling fields stay."""
    if path in fields:
        return fields.pop(path)
    name, _, rest = path.partition(".")
    inner = fields.get(name)
    if not isinstance(inner, dict | list):
        return None
    fields[name] = dict(inner) if isinstance(inner, dict) else {str(index): item for index, item in enumerate(inner)}
    return _take(fields[name], rest)


# Fields that an API or a logger adds to identify a call. They aren't part of the conversation, so they are not reported
# as ignored.
_BOOKKEEPING = {"id", "custom_id", "request_id", "model", "object", "type", "method", "url", "status", "status_code"}
_BOOKKEEPING |= {"created", "created_at", "timestamp"}
_BOOKKEEPING |= {"service_tier", "system_fingerprint", "cache_control", "tool_choice", "temperature", "lora_path"}
_BOOKKEEPING |= {"provider_specific_fields"}


def note_ignored(fields: Mapping[str, Any], notes: set[str], read: Collection[str] = (), prefix: str = "") -> None:
    for name, value in fields.items():
        if name not in read and name not in _BOOKKEEPING and _holds_text(value):
            notes.add(f"the field {prefix + name[:60]!r}")


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(value.strip())
