"""Converts Anthropic's blocks, the Responses API's items and OpenTelemetry's parts to chat messages, as vLLM does."""

from typing import Any

from megatron_ext.data.reading.fields import Names, renamed_message
from megatron_ext.data.reading.logs import lists_objects
from megatron_ext.data.reading.messages import Message, expect, filled, is_image, parse_tools, unquoted

_HIDDEN_REASONING = "reasoning that is encrypted or only summarised"
_BILLING = "x-anthropic-billing-header"
CALL_ITEMS = ("function_call", "custom_tool_call")
# vLLM shows the model a custom tool as a function with these parameters.
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def chat_messages(items: Any, names: Names, notes: set[str]) -> list[Message]:
    """Converts a list of messages or items to chat messages. OpenAI's and ShareGPT's messages pass through."""
    expect(isinstance(items, list), "the messages must be a list")
    messages: list[Message] = []
    for given in items:
        item = unquoted(given, "a message") if isinstance(given, str) and given.startswith("{") else given
        expect(isinstance(item, dict), "each message must be an object with a role and a content")
        item = _with_reasoning_details(renamed_message(filled(item), names), notes)
        if "parts" in item and "content" not in item:
            item["content"] = _blocks(item.pop("parts"))
        if "type" in item and "role" not in item and "from" not in item:
            _add_item(item, messages, notes)
        elif item.get("role") == "assistant" and messages and set(messages[-1]) == {"role", "reasoning"}:
            # This is the answer that the preceding reasoning item led to.
            messages[-1] |= _from_blocks(item, notes)[-1]
        else:
            messages += _from_blocks(item, notes)
    return messages


def _blocks(parts: Any) -> Any:
    """Converts OpenTelemetry's parts to Anthropic's blocks. Anything else is left for `parse_message` to check."""
    return list(map(_block, parts)) if isinstance(parts, list) else parts


def _block(part: Any) -> Any:
    match part:
        case {"type": "text", "content": text}:
            return {"type": "text", "text": text}
        case {"type": "reasoning", "content": text}:
            return {"type": "thinking", "thinking": text}
        case {"type": "tool_call"}:
            return part | {"type": "tool_use", "input": part.get("arguments")}
        case {"type": "tool_call_response"}:
            result = part.get("response", part.get("result"))
            is_text = isinstance(result, str | None) or lists_objects(result, "type")
            expect(is_text, "a tool's result was logged as a value, and not as its text")
            return {"type": "tool_result", "tool_use_id": part.get("id"), "content": _blocks(result)}
        case {"type": "blob", "modality": "image", "content": data}:
            return {"type": "image", "source": {"type": "base64", "media_type": part.get("mime_type"), "data": data}}
        case {"type": "uri", "modality": "image", "uri": address}:
            return {"type": "image", "image": address}
    return part


def _with_reasoning_details(message: Message, notes: set[str]) -> Message:
    """Reads OpenRouter's and MiniMax's `reasoning_details`.

    If they hold no text, a `reasoning` field beside them is only a summary, and is dropped.
    """
    details = unquoted(message.pop("reasoning_details", None) or [], "reasoning_details")
    expect(isinstance(details, list), "reasoning_details must be a list")
    if text := "".join(map(_text, details)):
        return {"reasoning_content": text} | message
    if details:
        notes.add(_HIDDEN_REASONING)
        message.pop("reasoning", None)
    return message


def with_summary_as_reasoning(item: Any) -> Any:
    """Uses a reasoning item's summary as its content, if it has no other. vLLM shows the model the first part of such a
    summary.
    """
    match item:
        case {"type": "reasoning", "summary": [part, *_]} if not (item.get("content") or item.get("encrypted_content")):
            return item | {"content": [part]}
    return item


def _add_item(item: dict[str, Any], messages: list[Message], notes: set[str]) -> None:
    """Adds a Responses API item to the messages.

    One assistant turn is spread over several items: its reasoning, its text and each of its tool calls.
    """
    kind = item["type"]
    if kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(filled({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}))
        return
    expect(kind in ("reasoning", *CALL_ITEMS), f"an item is {kind!r}, which no chat template can write")
    parts = item["content"] if isinstance(item.get("content"), list) else []
    reasoning = "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))
    if kind == "reasoning" and not reasoning:
        notes.add(_HIDDEN_REASONING)
        return
    if not messages or messages[-1].get("role") != "assistant":
        messages.append({"role": "assistant"})
    turn = messages[-1]
    if kind == "reasoning":
        turn["reasoning"] = f"{turn.get('reasoning', '')}{reasoning}"
    elif kind == "custom_tool_call":
        _add_call(turn, item.get("call_id"), item.get("name"), {"input": item.get("input", "")})
    else:
        _add_call(turn, item.get("call_id"), _full_name(item.get("namespace"), item.get("name")), item.get("arguments"))


def _full_name(namespace: Any, name: Any) -> Any:
    return f"{namespace}__{name}" if namespace and name else name


def _from_blocks(message: Message, notes: set[str]) -> list[Message]:
    """Converts a message made of Anthropic's blocks.

    Each tool result in a user message becomes a message of its own, before it.
    """
    if not isinstance(message.get("content"), list) or not message["content"]:
        return [message]
    results, parts, message = [], [], dict(message)
    for block in message.pop("content"):
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "thinking" and isinstance(thought := _joined(block.get("thinking") or "", ""), str):
            message["reasoning"] = f"{message.get('reasoning', '')}{thought}"
        elif kind == "redacted_thinking":
            notes.add(_HIDDEN_REASONING)
        elif kind == "tool_use":
            _add_call(message, block.get("id"), block.get("name"), block.get("input"))
        elif kind == "tool_result":
            results += _tool_result(block)
        else:
            parts.append({"type": "text", "text": block.get("refusal")} if kind == "refusal" else block)
    if results and not parts:
        return results
    if parts or not message.keys() & {"reasoning", "tool_calls"}:
        message["content"] = parts or ""
    return [*results, message]


def _tool_result(block: dict[str, Any]) -> list[Message]:
    """Converts a tool result block to a tool message. Any images in it follow as a user message."""
    content = block.get("content") or ""
    images = list(filter(is_image, content)) if isinstance(content, list) else []
    text = _joined([part for part in content if not is_image(part)] if images else content, "\n")
    result = filled({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
    return [result, {"role": "user", "content": images}] if images else [result]


def _add_call(message: Message, call_id: Any, name: Any, arguments: Any) -> None:
    calls = message.get("tool_calls", [])
    expect(isinstance(calls, list), "tool_calls must be a list")
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    message["tool_calls"] = [*calls, filled(call)]


def system_text(system: Any) -> Any:
    """Concatenates Anthropic's system blocks, leaving out the one that a client adds for billing."""
    if not isinstance(system, list):
        return system
    return _joined([block for block in _blocks(system) if not _text(block).startswith(_BILLING)], "")


def with_inline_system(messages: list[Message]) -> list[Message]:
    """Reads the system messages of a call to Anthropic's API, and marks each after the first message as `inline`.

    vLLM moves those to the front if the chat template takes a system message only there.
    """
    kept: list[Message] = []
    for message in messages:
        if message.get("role") != "system":
            kept.append(message)
        elif (text := system_text(message.get("content"))) and not str(text).startswith(_BILLING):
            kept.append({"role": "system", "content": text} | ({"inline": True} if kept else {}))
    return kept


def _joined(blocks: Any, separator: str) -> Any:
    """Joins a list of text blocks. Anything else is returned as it is, for `parse_message` to check."""
    if isinstance(blocks, list) and all(map(_text, blocks)):
        return separator.join(map(_text, blocks))
    return blocks


def _text(block: Any) -> str:
    return block["text"] if isinstance(block, dict) and isinstance(block.get("text"), str) else ""


def chat_tools(tools: list[Any], responses_api: bool) -> list[Any]:
    """Returns the functions that the model is shown. Those don't include the Responses API's built-in tools."""
    shown = []
    for tool in tools:
        kind = tool.get("type", "function")
        if "input_schema" in tool:
            shown.append(_function(tool | {"parameters": tool["input_schema"]}))
        elif kind == "namespace":
            members = parse_tools(tool.get("tools")) or []
            functions = [member for member in members if member.get("type") == "function"]
            shown += [_function(one | {"name": _full_name(tool.get("name"), one.get("name"))}) for one in functions]
        elif kind == "custom" and "name" in tool:
            shown.append(_function(tool | {"parameters": _ONE_STRING}))
        elif not responses_api or "function" in tool:
            shown.append(tool)
        elif kind == "function":
            shown.append(_function(tool))
    return shown


def _function(flat: dict[str, Any]) -> dict[str, Any]:
    function = {key: flat.get(key) for key in ("name", "description", "parameters", "strict", "defer_loading")}
    return {"type": "function", "function": filled(function)}
