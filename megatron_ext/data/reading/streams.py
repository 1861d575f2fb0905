"""Assembles a streamed response from its logged chunks, as a client would."""

import contextlib
import itertools
import re
from collections import defaultdict
from typing import Any

from megatron_ext.data.reading.messages import unquoted
from megatron_ext.data.reading.records import decode_json

_EVENT_DATA = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_SENT_IN_PIECES = {"content", "text", "refusal", "arguments", "partial_json"}
_SENT_IN_PIECES |= {"reasoning", "reasoning_content", "thinking"}
_UNFINISHED = "abort"
"""The finish reason of a stream that ends without one."""


def assembled(logged: Any) -> dict[str, Any] | None:
    """Returns the response that the server would have sent without streaming, or None if `logged` is not a stream."""
    chunks = _chunks(logged)
    if not any(map(_shows_a_stream, chunks)):
        return None
    if failure := next((chunk for chunk in chunks if chunk.get("error")), None):
        return failure
    if any("choices" in chunk for chunk in chunks):
        return _openai(chunks)
    if any(chunk.get("type") == "message_start" for chunk in chunks):
        return _anthropic(chunks)
    # The Responses API's last event holds the whole response.
    response = chunks[-1].get("response")
    return response if isinstance(response, dict) and response.get("output") else {"error": _UNFINISHED}


def _chunks(logged: Any) -> list[dict[str, Any]]:
    """Returns a stream's chunks.

    They may be logged as a list of objects, a JSON string of that list, or server-sent events in one string or a list
    of strings.
    """
    if isinstance(logged, str) and logged.startswith("["):
        with contextlib.suppress(ValueError):  # A string that isn't JSON is the text of an answer.
            logged = decode_json(logged)
    if isinstance(logged, list) and all(isinstance(event, str) for event in logged):
        logged = "\n".join(logged)
    if isinstance(logged, str) and logged.lstrip().startswith(("data:", "event:", ":")):
        events = _EVENT_DATA.findall(logged)
        from_server = any('"delta"' in event or '"choices"' in event for event in events)
        return [unquoted(event, "a stream's event") for event in events] if from_server else []
    return _objects(logged)


def _shows_a_stream(chunk: dict[str, Any]) -> bool:
    if chunk.get("type") in ("message_start", "response.created") or chunk.get("object") == "text_completion":
        return True
    return any("delta" in choice for choice in _objects(chunk.get("choices")))


def _openai(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    choices = _merged([[{"index": 0} | choice for choice in _objects(chunk.get("choices"))] for chunk in chunks])
    for choice in choices:
        choice["finish_reason"] = choice.get("finish_reason") or _UNFINISHED
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
    return _merged([chunk | {"choices": None} for chunk in chunks]) | {"choices": choices}


def _anthropic(events: list[dict[str, Any]]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant"}
    pieces = []
    for event in events:
        for part in _objects([event.get("message"), event.get("content_block"), event.get("delta")]):
            if "index" not in event:
                message |= part
            else:  # A delta has a type of its own, which must not replace its block's type.
                kind = None if "delta" in event else part.get("type")
                pieces.append(part | {"index": event["index"], "type": kind})
    blocks = [block | {"input": block.get("partial_json") or block.get("input")} for block in _merged([pieces])]
    return message | {"content": blocks, "stop_reason": message.get("stop_reason") or _UNFINISHED}


def _merged(values: list[Any], key: str = "") -> Any:
    """Merges the values that successive chunks give one field.

    Texts and lists are concatenated. For any other value, the last one wins.
    """
    values = [value for value in values if value not in (None, "")]
    if not values:
        return None
    groups = defaultdict(list)
    if all(isinstance(value, dict) for value in values):
        for name, item in itertools.chain.from_iterable(value.items() for value in values):
            groups[name].append(item)
        return {name: _merged(items, name) for name, items in groups.items()}
    if all(isinstance(value, list) for value in values):
        for place, item in enumerate(itertools.chain.from_iterable(values)):
            is_piece = isinstance(item, dict) and item.get("index") is not None
            groups[f"index {item['index']}" if is_piece else place].append(item)
        return [_merged(items) for items in groups.values()]
    is_text = key in _SENT_IN_PIECES and all(isinstance(value, str) for value in values)
    return "".join(values) if is_text else values[-1]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
