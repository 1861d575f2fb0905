"""Extracts the answer from a logged response, or finds that the request failed."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.data.reading.fields import RESPONSES, Fields, note_ignored
from megatron_ext.data.reading.messages import expect, filled, first
from megatron_ext.data.reading.records import decode_json
from megatron_ext.data.reading.streams import assembled

# The finish reasons that mean that the model stopped by itself. With any other, the server ended the answer, and the
# model wrote no stop token.
_MODEL_STOPPED = (None, "stop", "eos", "tool_calls", "tool_call", "function_call", "end_turn", "tool_use", "completed")
_SAID = ("content", "tool_calls", "function_call", "reasoning_content", "reasoning", "reasoning_details", "parts")


@dataclass(frozen=True)
class Reply:
    """A server's response. It has no items if the request failed."""

    items: list[Any] = field(default_factory=list)
    """Messages, or the Responses API's items."""
    cut_off: bool = False
    raw: bool = False
    """True if the answer continues the prompt's raw text, with no chat template."""
    model: Any = None
    anthropic: bool = False
    """True if the response is in the format of Anthropic's API."""


def take_reply(fields: Fields, quoted: bool, notes: set[str]) -> Reply | None:
    """Removes the server's response from the record's fields, and returns it.

    With `quoted`, a string may be a JSON response, and not the answer's text.
    """
    if _is_error(first(fields, "status_code", "status")):
        for name in (*RESPONSES, "error"):
            fields.pop(name, None)
        return Reply()
    given = first(fields, *RESPONSES)
    response = assembled(given) or (object_in(given) if quoted or not isinstance(given, str) else None)
    if response is not None and (reply := _reply(response, notes)):
        del fields[next(name for name in RESPONSES if name in fields)]
        return reply
    for name in ("choices", "output"):  # The response's fields stand beside the request's.
        if lists_objects(fields.get(name), "message" if name == "choices" else "type"):
            return _reply({name: fields.pop(name), "status": fields.get("status")}, notes)
    return None


def _reply(response: dict[str, Any], notes: set[str]) -> Reply | None:
    reply = _unnamed_reply(response, notes)
    return reply and replace(reply, model=reply.model or response.get("model"))


def _unnamed_reply(response: dict[str, Any], notes: set[str]) -> Reply | None:
    expect(
        not lists_objects(response.get("choices"), "delta"),
        "the response is one chunk of a stream; log all of a call's chunks in its record, as a list",
    )
    if response.get("error") or _is_error(first(response, "status_code", "code")):
        return Reply()
    if response.get("type") in ("errored", "canceled", "expired") or response.get("status") in ("failed", "cancelled"):
        return Reply()
    if (body := assembled(response.get("body")) or object_in(response.get("body"))) is not None:
        return _reply(body, notes)
    if lists_objects(response.get("choices"), "message", "text"):
        note_ignored({"choices[1:]": response["choices"][1:]}, notes)
        return _choice(filled(response["choices"][0]), response.get("prompt_token_ids"))
    if lists_objects(response.get("output"), "type"):
        return Reply(response["output"], response.get("status") not in _MODEL_STOPPED)
    if isinstance(response.get("message"), dict):  # This is an Anthropic batch result, or a single choice.
        return _choice(response)
    if response.get("role") == "assistant":
        return _choice({"message": response})
    return None


def _choice(choice: dict[str, Any], prompt_ids: Any = None) -> Reply:
    message = filled(choice["message"]) if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
    anthropic = message.get("type") == "message" and "stop_reason" in message
    reason = choice.get("finish_reason") or message.pop("stop_reason", None)
    # vLLM and SGLang have different names for the stop string that ended an answer. LiteLLM moves both into
    # `provider_specific_fields`.
    extras = choice | (object_in(choice.get("provider_specific_fields")) or {})
    at_stop_string = isinstance(first(extras, "stop_reason", "matched_stop"), str)
    for name in ("usage", "stop_sequence"):
        message.pop(name, None)
    prompt_ids, ids = extras.get("prompt_token_ids") or prompt_ids, first(extras, "token_ids", "response_token_ids")
    if prompt_ids and ids:  # The request asked for them with return_token_ids.
        message |= {"prompt_token_ids": prompt_ids, "token_ids": ids}
    if "refusal" in message:
        message.setdefault("content", message.pop("refusal"))
    items = [message | {"role": "assistant"}] if any(map(message.get, _SAID)) else []
    cut_off = at_stop_string or reason not in _MODEL_STOPPED
    return Reply(items, cut_off, raw="message" not in choice, model=message.get("model"), anthropic=anthropic)


def object_in(value: Any) -> dict[str, Any] | None:
    """Returns the object that a value holds, or None.

    Loggers and tables often store an object as a JSON string. Any other string is text.
    """
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = decode_json(value)
    return filled(value) if isinstance(value, dict) else None


def lists_objects(value: Any, *keys: str) -> bool:
    """Returns whether the value is a list that begins with an object.

    If `keys` are given, the object must have one of them.
    """
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return not keys or not value[0].keys().isdisjoint(keys)


def _is_error(status: Any) -> bool:
    return len(text := str(status)) == 3 and text.isdecimal() and text[0] in "45"
