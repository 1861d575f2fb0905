"""Takes a logged call apart: the request, and the answer or why there is none."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.data.reading.fields import CHATS, REQUESTS, RESPONSES, SHAPES, Fields, note_ignored
from megatron_ext.data.reading.messages import expect, filled, first
from megatron_ext.data.reading.records import decode_json
from megatron_ext.data.reading.streams import assembled

# For any other reason, the server ended the answer and the model wrote no stop token.
_MODEL_STOPPED = (None, "stop", "eos", "tool_calls", "function_call", "end_turn", "tool_use", "completed")
_SAID = ("content", "tool_calls", "function_call", "reasoning_content", "reasoning", "reasoning_details")


@dataclass(frozen=True)
class Reply:
    """What a server sent back. With no items, the request failed."""

    items: list[Any] = field(default_factory=list)
    """Messages, or the Responses API's items."""
    cut_off: bool = False
    raw: bool = False
    """It continues the prompt's text, with no chat template."""
    model: Any = None


def lift_request(fields: Fields) -> bool:
    """Moves the fields of a request object, if there is one, up among the record's."""
    stands_alone = any(name in fields for name in SHAPES if name not in REQUESTS)
    if stands_alone and not _object(fields.get("response")):
        return False
    for name in REQUESTS:
        request = _object(fields.get(name))
        if request is not None and "body" in request:
            request = _object(request["body"])
        if request is not None and any(key in request for key in (*CHATS, "input", "prompt")):
            del fields[name]
            fields |= filled(request)
            return True
    return False


def lift_settings(fields: Fields) -> None:
    """Gives a request's settings the names that they have in a record."""
    if isinstance(fields.get("extra_body"), dict):  # Where OpenAI's client takes vLLM's own settings.
        fields |= filled(fields.pop("extra_body"))
    for name in ("reasoning", "output_config"):
        if isinstance(fields.get(name), dict) and fields[name].get("effort"):
            fields.setdefault("reasoning_effort", fields.pop(name)["effort"])
    if isinstance(fields.get("text"), dict):  # The Responses API's output format.
        del fields["text"]
    if "functions" in fields and "tools" not in fields:
        fields["tools"] = fields.pop("functions")
    expect(
        not fields.get("previous_response_id"),
        "the request continues previous_response_id, so the log lacks the turns that the model read before it",
    )


def take_reply(fields: Fields, quoted: bool, notes: set[str]) -> Reply | None:
    """Removes a server's response from the record. With `quoted`, a string may be one, and not the answer itself."""
    if _is_error(first(fields, "status_code", "status")):
        for name in (*RESPONSES, "error"):
            fields.pop(name, None)
        return Reply()
    given = first(fields, *RESPONSES)
    response = assembled(given) or (_object(given) if quoted or not isinstance(given, str) else None)
    if response is not None and (reply := _reply(response, notes)):
        del fields[next(name for name in RESPONSES if name in fields)]
        return reply
    for name in ("choices", "output"):  # The response's fields stand beside the request's.
        if _lists(fields.get(name), "message" if name == "choices" else "type"):
            return _reply({name: fields.pop(name), "status": fields.get("status")}, notes)
    return None


def _reply(response: dict[str, Any], notes: set[str]) -> Reply | None:
    reply = _unnamed_reply(response, notes)
    return reply and replace(reply, model=reply.model or response.get("model"))


def _unnamed_reply(response: dict[str, Any], notes: set[str]) -> Reply | None:
    expect(
        not _lists(response.get("choices"), "delta"),
        "the response is one chunk of a stream; log all of a call's chunks in its record, as a list",
    )
    if response.get("error") or _is_error(first(response, "status_code", "code")):
        return Reply()
    if response.get("type") in ("errored", "canceled", "expired") or response.get("status") in ("failed", "cancelled"):
        return Reply()
    if (body := assembled(response.get("body")) or _object(response.get("body"))) is not None:
        return _reply(body, notes)
    if _lists(response.get("choices"), "message", "text"):
        note_ignored({"choices[1:]": response["choices"][1:]}, notes)
        return _choice(filled(response["choices"][0]), response.get("prompt_token_ids"))
    if _lists(response.get("output"), "type"):
        return Reply(response["output"], response.get("status") not in _MODEL_STOPPED)
    if isinstance(response.get("message"), dict):  # An Anthropic batch's result, or a lone choice.
        return _choice(response)
    if response.get("role") == "assistant":
        return _choice({"message": response})
    return None


def _choice(choice: dict[str, Any], prompt_ids: Any = None) -> Reply:
    message = filled(choice["message"]) if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
    reason = choice.get("finish_reason") or message.pop("stop_reason", None)
    at_stop_string = isinstance(choice.get("stop_reason"), str)  # vLLM's field.
    for name in ("usage", "stop_sequence"):
        message.pop(name, None)
    if prompt_ids and choice.get("token_ids"):  # From vLLM's return_token_ids.
        message |= {"prompt_token_ids": prompt_ids, "token_ids": choice["token_ids"]}
    if "refusal" in message:
        message.setdefault("content", message.pop("refusal"))
    items = [message | {"role": "assistant"}] if any(map(message.get, _SAID)) else []
    cut_off = at_stop_string or reason not in _MODEL_STOPPED
    return Reply(items, cut_off, raw="message" not in choice, model=message.get("model"))


def _object(value: Any) -> dict[str, Any] | None:
    """Loggers and tables often keep an object as a string of JSON. Any other string is text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = decode_json(value)
    return filled(value) if isinstance(value, dict) else None


def _lists(value: Any, *keys: str) -> bool:
    """Whether it is a list of objects that have one of these keys."""
    return bool(isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & set(keys))


def _is_error(status: Any) -> bool:
    return len(text := str(status)) == 3 and text.isdecimal() and text[0] in "45"
