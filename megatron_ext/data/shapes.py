"""Brings every record shape that users have to one `Conversation`."""

import json
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.data.records import BadRecord, Record
from megatron_ext.errors import UserError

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


def refusal(record: Record, error: BadRecord) -> UserError:
    return UserError(f"{record.where}: {error}. Mend it, or set data.on_bad_record=skip.")


def parse(record: Record) -> Conversation:
    if isinstance(record.value, BadRecord):
        raise record.value
    _expect(isinstance(record.value, dict), f"the record is a {type(record.value).__name__}, not an object")
    row = _filled(record.value)
    group = _first(row, "source", "category")
    conversation = Conversation(group=None if group is None else str(group))
    conversation.cut_off = row.get("finish_reason") == "length"
    if messages := _messages(row):
        if row.get("system") and messages[0]["role"] != "system":
            messages.insert(0, _turn("system", row["system"]))
        conversation.messages, conversation.tools = messages, _tools(row.get("tools"))
    elif "input_ids" in row:
        conversation.token_ids, conversation.loss_mask = _tokens(row)
    else:
        _expect(
            "text" in row,
            "the record has no messages, conversations, instruction, prompt, turns, text or input_ids "
            f"(it has {', '.join(list(row)[:8]) or 'nothing'})",
        )
        conversation.text = _text(row["text"])
    try:
        json.dumps(vars(conversation), ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise BadRecord("the text is not valid UTF-8; save the file in that encoding") from error
    return conversation


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise BadRecord(problem)


def _filled(mapping: dict[str, Any]) -> dict[str, Any]:
    """JSON that was saved from a table has null in the columns that a row doesn't use."""
    return {key: value for key, value in mapping.items() if value is not None}


def _first(row: dict[str, Any], *keys: str) -> Any:
    return next((row[key] for key in keys if key in row), None)


def _messages(row: dict[str, Any]) -> list[Message]:
    for key in ("messages", "conversations", "conversation"):
        if row.get(key):
            return _chat(_unquoted(row[key], key))
    if "instruction" in row:
        parts = [_text(row[key]) for key in ("instruction", "input") if key in row]
        return _exchange("\n\n".join(filter(None, parts)), _first(row, "output", "response"))
    if "turns" in row:
        _expect(isinstance(row["turns"], list), "turns must be a list")
        return [_message(turn) if isinstance(turn, dict) else _turn("user", turn) for turn in row["turns"]]
    if "prompt" in row:
        return _exchange(row["prompt"], _first(row, "completion", "response"))
    return []


def _exchange(prompt: Any, answer: Any) -> list[Message]:
    sides = [(role, side) for role, side in (("user", prompt), ("assistant", answer)) if side is not None]
    return [turn for role, side in sides for turn in (_chat(side) if isinstance(side, list) else [_turn(role, side)])]


def _chat(messages: Any) -> list[Message]:
    _expect(isinstance(messages, list), "the messages must be a list")
    return [_message(message) for message in messages]


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content)}


def _message(given: Any) -> Message:
    _expect(isinstance(given, dict), "each message must be an object with a role and a content")
    name = str(_first(_filled(given), "role", "from")).strip().lower()
    _expect(name in _ROLES, f"the role {name[:40]!r} is not system, user, assistant or tool")
    given = _filled(given)
    content, calls = _first(given, "content", "value"), given.get("tool_calls") or given.get("function_call")
    reasoning = _first(given, "reasoning_content", "reasoning", "thinking")
    if name == "function_call":
        content, calls = None, content
    _expect(content is not None or calls or reasoning, f"a {name} message has no content")
    message = _turn(_ROLES[name], "" if content is None else content)
    message |= {key: str(given[key]) for key in ("name", "tool_call_id") if key in given}
    if reasoning:
        message["reasoning_content"] = message["thinking"] = _text(reasoning)  # Templates read one or the other.
    if calls:
        calls = _unquoted(calls, "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRecord("a tool call has no name")
    # The OpenAI format quotes the arguments, and templates want them as an object.
    arguments = _unquoted(function.get("arguments") or {}, "a tool call's arguments")
    named = {"name": function["name"], "arguments": arguments}
    return _filled({"id": call.get("id"), "type": "function", "function": named})


def _tools(tools: Any) -> list[Any] | None:
    tools = _unquoted(tools or [], "tools")
    _expect(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools), "tools must list objects")
    return tools or None


def _unquoted(value: Any, what: str) -> Any:
    """Tables often keep a nested value as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"the string in {what} is not valid JSON") from error


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(map(_part, content))  # As vLLM joins content parts.
    _expect(type(content) in (str, int, float), f"a content is a {type(content).__name__}, not text")
    return str(content)


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part)
    _expect(part.get("text") is not None, f"a content part is {part.get('type')!r}, and only text can be trained on")
    return _text(part["text"])


def _tokens(row: dict[str, Any]) -> tuple[list[int], list[int]]:
    ids, mask = row["input_ids"], _first(row, "loss_mask", "assistant_masks", "completion_mask")
    _expect(isinstance(ids, list) and all(type(token) is int for token in ids), "input_ids must list whole numbers")
    if mask is None and isinstance(row.get("labels"), list):
        mask = [label != -100 for label in row["labels"]]
    kept = row.get("attention_mask", [1] * len(ids))
    for name, flags in (("loss_mask", mask), ("attention_mask", kept)):
        fits = isinstance(flags, list) and len(flags) == len(ids) and all(flag in (0, 1) for flag in flags)
        _expect(fits, f"{name} must hold a 0 or 1 for each of the input_ids")
    unpadded = [index for index, flag in enumerate(kept) if flag]
    return [ids[index] for index in unpadded], [int(mask[index]) for index in unpadded]
