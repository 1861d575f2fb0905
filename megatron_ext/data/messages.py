"""A conversation, and the parsing of one message: its role, content, reasoning and tool calls."""

import json
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.data.records import BadRecord

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}


@dataclass
class Conversation:
    """Holds `messages`, or plain `text`, or `token_ids` with their `loss_mask`."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    loss_mask: list[int] | None = None
    group: str | None = None
    """The record's `source` or `category`, by which evaluation reports."""
    cut_off: bool = False
    """The last answer hit a length limit, so the model never ended that turn."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise BadRecord(problem)


def filled(mapping: dict[str, Any]) -> dict[str, Any]:
    """JSON that was saved from a table has null in the columns that a row doesn't use."""
    return {key: value for key, value in mapping.items() if value is not None}


def first(row: dict[str, Any], *keys: str) -> Any:
    return next((row[key] for key in keys if key in row), None)


def turn_of(role: str, content: Any) -> Message:
    return {"role": role, "content": text_of(content)}


def parse_message(given: Any) -> Message:
    expect(isinstance(given, dict), "each message must be an object with a role and a content")
    name = str(first(filled(given), "role", "from")).strip().lower()
    expect(name in _ROLES, f"the role {name[:40]!r} is not system, user, assistant or tool")
    given = filled(given)
    content, calls = first(given, "content", "value"), given.get("tool_calls") or given.get("function_call")
    reasoning = first(given, "reasoning_content", "reasoning", "thinking")
    if name == "function_call":
        content, calls = None, content
    expect(content is not None or calls or reasoning, f"a {name} message has no content")
    message = turn_of(_ROLES[name], "" if content is None else content)
    message |= {key: str(given[key]) for key in ("name", "tool_call_id") if key in given}
    if reasoning:
        message["reasoning_content"] = message["thinking"] = text_of(reasoning)  # Templates read one or the other.
    if calls:
        calls = unquoted(calls, "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRecord("a tool call has no name")
    # The OpenAI format quotes the arguments, and templates want them as an object.
    arguments = unquoted(function.get("arguments") or {}, "a tool call's arguments")
    named = {"name": function["name"], "arguments": arguments}
    return filled({"id": call.get("id"), "type": "function", "function": named})


def parse_tools(tools: Any) -> list[Any] | None:
    tools = unquoted(tools or [], "tools")
    expect(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools), "tools must list objects")
    return tools or None


def unquoted(value: Any, what: str) -> Any:
    """Tables often keep a nested value as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"the string in {what} is not valid JSON") from error


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(map(_part, content))  # As vLLM joins content parts.
    expect(type(content) in (str, int, float), f"a content is a {type(content).__name__}, not text")
    return str(content)


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return text_of(part)
    expect(part.get("text") is not None, f"a content part is {part.get('type')!r}, and only text can be trained on")
    return text_of(part["text"])
