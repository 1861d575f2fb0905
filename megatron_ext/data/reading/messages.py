"""Defines `Conversation`, and parses one message: its role, content, reasoning and tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.data.reading.records import BadRecord, decode_json

Message = dict[str, Any]
"""A message in OpenAI's format.

`content` is a string, a list of text and image parts, or None in a message that has only reasoning or tool calls.
"""

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MESSAGE_FIELDS = {"role", "from", "content", "value", "name", "tool_call_id", "tool_calls", "function_call", "weight"}
MESSAGE_FIELDS |= {*_REASONING_FIELDS, "finish_reason", "token_ids", "prompt_token_ids", "prompt_shared", "regenerated"}
MESSAGE_FIELDS |= {"images", "inline"}
RECORD_FIELDS = {"tools", "source", "category", "finish_reason", "chat_template_kwargs", "reasoning_effort"}
CUT_OFF = ("length", "repetition", "content_filter", "abort", "error")
"""The finish reasons of an answer that has no stop token."""
_IMAGE_TYPES = ("image_url", "input_image", "image")

_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
# Markers that loggers leave in place of text. Each is searched for in a conversation's JSON, so a pattern in quotes
# matches only a whole value.
_MARKS_OF_A_CUT = [
    ("LiteLLM redacted its text", r'"redacted-by-litellm"'),
    ("LiteLLM redacted its text", r'"redacted by litellm\. \'litellm\.turn_off_message_logging'),
    ("LiteLLM cut its text", r"\(litellm_truncated skipped \d+ chars"),
    ("LiteLLM cut its text", r'truncated by litellm, this logger does not support large content"'),
    ("LiteLLM cut its image", r"\[base64_data truncated: \d"),
    ("Langfuse cut its text", r'"<truncated due to size exceeding limit>"'),
    ("Langfuse masked its text", r'"<fully masked due to failed mask function>"'),
    ("Langfuse took out its image", r'"@@@langfuseMedia:type='),
]


class CutText(BadRecord):
    """A logger truncated or redacted what the model read or wrote."""


class NotACall(BadRecord):
    """A log record that is not a call of the model. It is counted and skipped, and doesn't count as broken."""

    REASON = "not a call for text, as a span or an embedding is"

    def __str__(self) -> str:
        return f"it is {self.REASON}"


@dataclass
class Conversation:
    """One parsed record: chat `messages`, plain `text`, or `token_ids` with their `loss_mask`."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    loss_mask: list[int] | None = None
    group: str | None = None
    """The record's `source` or `category`. Evaluation reports each group separately."""
    cut_off: bool = False
    """True if the last answer hit a length limit, so that the model never ended its turn."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    templated: bool = True
    """False if the server was sent the prompt as raw text, with no chat template."""
    separate_turns: bool = False
    """True if each user message is a turn to be answered before the next, as in MT-Bench."""
    logged: bool = field(default=False, compare=False)
    """True if the record is a call from a server's log."""
    chat_call: bool = field(default=False, compare=False)
    """True if the record is a logged call of a chat API, so that the server applied a chat format."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The request's fields whose effect on the prompt depends on the target."""


def require_whole_text(conversation: Conversation) -> None:
    """Refuses text that is not valid UTF-8, and text that a logger has marked as truncated or redacted."""
    text = json.dumps(vars(conversation), ensure_ascii=False, default=lambda _: None)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord("the text is not valid UTF-8; save the file in that encoding") from error
    for what_happened, mark in _MARKS_OF_A_CUT:
        if re.search(mark, text):
            raise CutText(f"{what_happened}, so the log lacks what the model read or wrote")


def conversation_of(messages: list[Message], fields: dict[str, Any]) -> Conversation:
    """Builds a conversation from parsed messages and their record's `RECORD_FIELDS`. `fields` must hold no nulls."""
    arguments = unquoted(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    expect(isinstance(arguments, dict), "chat_template_kwargs must be an object")
    expect("chat_template" not in arguments, "a record can't bring its own template; give it in data.chat_template")
    effort = fields.get("reasoning_effort") or None
    group, turns = first(fields, "source", "category"), fields.get("turns")
    expect(isinstance(effort, str | None), "reasoning_effort must be a word, such as low or high")
    return Conversation(
        messages,
        parse_tools(fields.get("tools")) if messages else None,
        group=None if group is None else str(group).strip(),
        cut_off=fields.get("finish_reason") in CUT_OFF,
        chat_template_kwargs=filled(arguments),
        reasoning_effort=effort,
        separate_turns=isinstance(turns, list) and not any(isinstance(turn, dict) for turn in turns),
    )


def is_answer(message: Message) -> bool:
    """Returns whether this is an assistant message to train on, and not only context for a later answer."""
    return message["role"] == "assistant" and message.get("weight") != 0


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise BadRecord(problem)


def filled(mapping: dict[str, Any]) -> dict[str, Any]:
    """Drops null values. JSON that was saved from a table has null in each column that a record doesn't use."""
    return {key: value for key, value in mapping.items() if value is not None}


def first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def turn_of(role: str, content: Any) -> Message:
    """Builds a message. Several content parts are kept separate, since templates join them in different ways."""
    if isinstance(content, list) and (len(content) > 1 or any(map(is_image, content))):
        expect(role != "assistant" or not any(map(is_image, content)), "an answer has an image, which no target writes")
        return {"role": role, "content": [_parsed_part(part) for part in content]}
    return {"role": role, "content": text_of(content)}


def _parsed_part(part: Any) -> dict[str, Any]:
    return image_part(reference_in(part)) if is_image(part) else {"type": "text", "text": _part(part)}


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in _IMAGE_TYPES or ("type" not in part and "image" in part))


def image_part(reference: str | bytes | None) -> dict[str, Any]:
    """Builds an image content part. With None, the part is a placeholder for one of the record's `images`."""
    return {"type": "image_url", "image_url": {"url": reference}}


def reference_in(image: Any) -> str | bytes | None:
    """Returns the bytes, path or URL of the image in a content part or in a table's image cell."""
    if not isinstance(image, dict):
        expect(isinstance(image, str | bytes | None), f"an image is a {type(image).__name__}, not a path, URL or bytes")
        return image
    if image.get("type") == "base64" and isinstance(image.get("data"), str):  # This is Anthropic's image source.
        return f"data:{image.get('media_type')};base64,{image['data']}"
    # A table that was saved as JSON has its bytes in base64.
    if isinstance(image.get("bytes"), str) and image["bytes"]:
        return f"data:image;base64,{image['bytes']}"
    inner = next(filter(None, map(image.get, ("image_url", "source", "image", "bytes", "url", "path"))), None)
    expect(inner or not image.get("file_id"), "an image is given by its file_id, so the log lacks its bytes")
    expect(inner or image.get("type") not in ("image_url", "input_image"), f"an {image.get('type')} part has no URL")
    return reference_in(inner)


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Returns the image parts of parsed messages, in order.

    After `parse`, each part's `image_url` has a `data:` URL.
    """
    contents = (message.get("content") for message in messages)
    return [part for content in contents if isinstance(content, list) for part in content if is_image(part)]


def parse_message(given: Any) -> Message:
    expect(isinstance(given, dict), "each message must be an object with a role and a content")
    given = filled(given)
    name = str(first(given, "role", "from")).strip().lower()
    expect(
        name in _ROLES,
        f"the role {name[:40]!r} is not system, user, assistant or tool; "
        "data.fields can name roles, as in +data.fields.user=NAME",
    )
    content, calls = first(given, "content", "value"), given.get("tool_calls") or given.get("function_call")
    reasoning = next(filter(None, map(given.get, _REASONING_FIELDS)), None)
    if name == "function_call":
        content, calls = None, content
    if isinstance(given.get("images"), list) and given["images"]:  # Ollama lists a message's images beside its content.
        texts = content if isinstance(content, list) else [content] if content else []
        content = [*(image_part(reference_in(image)) for image in given["images"]), *texts]
    expect(content is not None or calls or reasoning or given.get("token_ids"), f"a {name} message has no content")
    message: Message = {"role": _ROLES[name], "content": None} if content is None else turn_of(_ROLES[name], content)
    message |= {key: str(given[key]) for key in ("name", "tool_call_id") if key in given}
    if message["role"] == "system" and given.get("inline") is True:  # See `dialects.with_inline_system`.
        message["inline"] = True
    if reasoning:
        message["reasoning_content"] = only_text(reasoning)
    if calls:
        calls = unquoted(calls, "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | _training_fields(given) if message["role"] == "assistant" else message


def _training_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that say whether an assistant message is trained on, and with which token ids."""
    weight = given.get("weight", 1)
    expect(weight in (0, 1), f"a message's weight is {weight!r:.40}, and must be 0 or 1")
    fields: dict[str, Any] = {} if weight else {"weight": 0}
    if given.get("finish_reason") in CUT_OFF:
        fields["finish_reason"] = given["finish_reason"]
    if given.get("token_ids") and "prompt_token_ids" in given:
        for key in ("prompt_token_ids", "token_ids"):
            ids = fields[key] = given[key]
            expect(isinstance(ids, list) and set(map(type, ids)) <= {int}, f"{key} must list whole numbers")
        shared = fields["prompt_shared"] = given.get("prompt_shared", 0)
        expect(type(shared) is int and shared >= 0, "prompt_shared must be a count of tokens")
    if "regenerated" in given:
        answer = given["regenerated"]
        expect(isinstance(answer, dict) and "regenerated" not in answer, "regenerated must be one message")
        fields["regenerated"] = parse_message({**answer, "role": "assistant"})
    return fields


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRecord("a tool call has no name")
    # OpenAI's format has the arguments as a JSON string.
    arguments = unquoted(function.get("arguments") or {}, "a tool call's arguments")
    named = {"name": str(function["name"]), "arguments": arguments}
    return filled({"id": call.get("id"), "type": "function", "function": named})


def with_quoted_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def parse_tools(tools: Any) -> list[Any] | None:
    tools = unquoted(tools or [], "tools")
    expect(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools), "tools must list objects")
    return tools or None


def unquoted(value: Any, what: str) -> Any:
    """Decodes a JSON string, and returns any other value as it is.

    Tables often store a nested value as such a string.
    """
    try:
        return decode_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadRecord(f"the string in {what} is not valid JSON") from error


def text_of(content: Any) -> str:
    """Returns the content's text, leaving out any images."""
    return only_text([part for part in content if not is_image(part)] if isinstance(content, list) else content)


def only_text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(map(_part, content))  # vLLM joins content parts with a line break.
    expect(type(content) in (str, int, float), f"a content is a {type(content).__name__}, not text")
    return str(content)


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return only_text(part)
    expect(part.get("text") is not None or part.get("type") != "text", "a text part has no text")
    expect(not is_image(part), "an image stands where only text can")
    kind = part.get("type")
    expect(part.get("text") is not None, f"a content part is {kind!r}, and only text and images can be trained on")
    return only_text(part["text"])
