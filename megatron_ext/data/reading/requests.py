"""Finds the request in a record. Each request field that changes the prompt is applied as in vLLM, or refused."""

from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.data.reading.fields import CHATS, DESCRIBING, REQUESTS, RESPONSES, SHAPES, Fields, renamed
from megatron_ext.data.reading.loggers import request_and_response
from megatron_ext.data.reading.logs import Reply, lists_objects, object_in
from megatron_ext.data.reading.messages import NotACall, expect, filled, first, unquoted
from megatron_ext.data.reading.records import Record

_EARLIER_TURNS = "the log lacks the turns that the model read before it"
_EMBEDDINGS = "the model read embeddings, and not tokens"
_MEDIA = "the log doesn't say which tokens the model read for that"
_CONTINUED = "the answer continues a message, and has no turn of its own"
_REFUSED_IF_SET = {
    "previous_response_id": _EARLIER_TURNS,
    "previous_input_messages": "the model read turns in Harmony's format, which no chat template can write",
    "session_params": _EARLIER_TURNS,
    "prompt_embeds": _EMBEDDINGS,
    "input_embeds": _EMBEDDINGS,
    "image_data": _MEDIA,
    "audio_data": _MEDIA,
    "video_data": _MEDIA,
    "continue_final_message": _CONTINUED,
    "suffix": "the server wrapped the prompt in markup of its own",
}
_REFUSED_IF_FALSE = {
    "add_generation_prompt": _CONTINUED,
    "include_reasoning": "the log lacks the reasoning that the model wrote",
}
_LEFT_TO_THE_TARGET = (
    "chat_template",
    "truncate_prompt_tokens",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "images_config",
    "min_dynamic_patch",
    "max_dynamic_patch",
)
"""Request fields whose effect on the prompt depends on the target. `chat/settings.py` checks them."""


@dataclass(frozen=True)
class Opened:
    """A record whose fields have been given our names."""

    fields: Fields
    """The fields that aren't null, including those of the record's request."""
    given: Fields
    """The record's own fields, including the null ones."""
    has_request: bool
    """True if the record holds a request object, which makes it a logged call."""


def open_record(record: Record, notes: set[str]) -> Opened:
    """Renames a record's fields, and lifts its request's fields up among them.

    The record must be an object. A field that `data.fields` names overrides the request's value.
    """
    pair = request_and_response(record.value, record.names)
    given = renamed(record.value, record.names, set() if pair else notes)
    if pair:  # The rest is the logger's own bookkeeping.
        given = {name: value for name, value in given.items() if name in DESCRIBING} | pair
    fields = filled(given)
    if _is_embedding_call(fields):
        raise NotACall
    has_request = _lift_request(fields)
    if isinstance(fields.get("extra_body"), dict):  # OpenAI's client takes vLLM's own settings there.
        fields |= filled(fields.pop("extra_body"))
    # A dataset's own `input_ids` may stand beside its text.
    has_new_ids = fields.get("input_ids") and "input_ids" not in given
    expect(not has_new_ids, "the request has input_ids, which the model read in place of its text")
    for name in DESCRIBING & record.names.keys():
        if record.names[name] is None:
            fields.pop(name, None)
        elif given.get(name) is not None:
            fields[name] = given[name]
    return Opened(fields, given, has_request)


def _is_embedding_call(fields: Fields) -> bool:
    response = object_in(first(fields, *RESPONSES)) or fields
    return lists_objects((object_in(response.get("body")) or response).get("data"), "embedding")


def _lift_request(fields: Fields) -> bool:
    """Moves the fields of the record's request object up among the record's own. Returns whether there was one."""
    stands_alone = any(name in fields for name in SHAPES if name not in REQUESTS)
    if stands_alone and not object_in(fields.get("response")):
        return False
    for name in REQUESTS:
        request = object_in(fields.get(name))
        if request is not None and "body" in request:
            request = object_in(request["body"])
        if request is not None and any(key in request for key in (*CHATS, "input", "prompt")):
            del fields[name]
            fields |= request | _one_prompt(request.get("prompt"))
            return True
    return False


def _one_prompt(prompt: Any) -> Fields:
    """Unwraps a list of one prompt. The completions API also takes several prompts or token ids, which are refused."""
    if not isinstance(prompt, list) or not prompt or isinstance(prompt[0], dict):
        return {}
    expect(len(prompt) == 1 and isinstance(prompt[0], str), "the request's prompt is token ids or several prompts")
    return {"prompt": prompt[0]}


def take_settings(fields: Fields, is_raw: bool) -> Fields:
    """Renames a request's settings to a record's field names, and returns those whose effect depends on the target."""
    for name, consequence in _REFUSED_IF_SET.items():
        expect(not _is_on(fields.get(name)), f"the request has {name}, so {consequence}")
    for name, consequence in _REFUSED_IF_FALSE.items():
        expect(not _is_false(fields.get(name)), f"the request has {name}=false, so {consequence}")
    settings = {name: fields.pop(name) for name in _LEFT_TO_THE_TARGET if fields.get(name)}
    if (adds := fields.pop("add_special_tokens", "")) != "" and _is_on(adds) != is_raw:  # The default is `is_raw`.
        settings["add_special_tokens"] = _is_on(adds)
    for name in ("reasoning", "output_config"):
        if isinstance(fields.get(name), dict) and fields[name].get("effort"):
            fields.setdefault("reasoning_effort", fields.pop(name)["effort"])
    if (object_in(fields.get("thinking")) or {}).get("type") == "disabled":
        del fields["thinking"]
        fields["reasoning_effort"], settings["thinking"] = "none", "disabled"
    if lists_objects(fields.get("documents")):
        arguments = unquoted(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        expect(isinstance(arguments, dict), "chat_template_kwargs must be an object")
        fields["chat_template_kwargs"] = arguments | {"documents": fields.pop("documents")}
    if isinstance(fields.get("text"), dict):  # An object in `text` is the Responses API's output format.
        del fields["text"]
    if "functions" in fields and "tools" not in fields:
        fields["tools"] = fields.pop("functions")
    return settings


def without_echo(reply: Reply, fields: Fields) -> Reply:
    """Removes the prompt from the start of an echoed completion.

    With `echo`, the text begins with the prompt, unless vLLM returned the token ids too.
    """
    if not (_is_on(fields.get("echo")) and reply.raw and reply.items) or "token_ids" in reply.items[0]:
        return reply
    prompt, text = str(fields.get("prompt")), str(reply.items[0].get("content"))
    expect(text.startswith(prompt), "the request has echo, and its answer doesn't begin with its prompt")
    answer = text.removeprefix(prompt)
    return replace(reply, items=[reply.items[0] | {"content": answer}] if answer else [])


def _is_false(value: Any) -> bool:
    """Returns whether a flag is false. A table stores a flag as text."""
    return value is False or (isinstance(value, str) and value.lower() == "false")


def _is_on(value: Any) -> bool:
    return bool(value) and not _is_false(value)
