"""Reads the call log that `serve` writes. Each of a call's answers becomes a record."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.data.reading.fields import HOW_ASKED, Fields
from megatron_ext.data.reading.records import CALL_LOG_FIELD, BadRecord, Record
from megatron_ext.data.reading.shapes import parse_without_reading
from megatron_ext.files import require_version

FORMAT_VERSION = 1
_CHANGE_THE_TOKENS = {"chat_template", "truncate_prompt_tokens", "add_special_tokens"}


def is_logged_call(record: Record) -> bool:
    return isinstance(record.value, dict) and CALL_LOG_FIELD in record.value


def answers_of(record: Record) -> list[Record]:
    require_version(record.value[CALL_LOG_FIELD], FORMAT_VERSION, Path(record.where))
    try:
        return [_answer(record, choice) for choice in record.value["choices"]]
    except (KeyError, TypeError) as error:
        return [replace(record, value=BadRecord(f"it is not as `serve` wrote it ({error!r:.60})"))]


def _answer(record: Record, choice: Fields) -> Record:
    """Returns the answer with its request. If their text doesn't say what the model saw, the token ids stand alone."""
    call = record.value
    if call["has_media"] and call["request"] is None:
        return replace(record, value=BadRecord("it follows a built-in tool's call, so the log lacks its images"))
    with_request = replace(record, value=_with_request(call, choice))
    if call["has_media"] or (choice["text"] and _gives_the_prompt(with_request)):
        return with_request
    return replace(record, value=_as_token_ids(call, choice))


def _gives_the_prompt(record: Record) -> bool:
    """Returns False for a request that refers to earlier turns, continues a message, or has its own template."""
    try:
        return _CHANGE_THE_TOKENS.isdisjoint(parse_without_reading(record, set()).settings)
    except BadRecord:
        return False


def _with_request(call: Fields, choice: Fields) -> Fields:
    request: dict[str, Any] = (call["request"] or {}) | {"temperature": call["temperature"]}
    if call["endpoint"] == "/v1/messages":  # The field shows which API was called, even if it is empty.
        request.setdefault("system", "")
    if call["endpoint"] != "/v1/completions":
        choice = choice | {"message": {"content": choice["text"]}}
    response = {"model": call["model"], "prompt_token_ids": call["prompt_token_ids"], "choices": [choice]}
    return {"request": request, "response": response}


def _as_token_ids(call: Fields, choice: Fields) -> Fields:
    prompt, answer = call["prompt_token_ids"], choice["token_ids"]
    tokens = {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}
    return tokens | {"model": call["model"], "temperature": call["temperature"], HOW_ASKED: {"logged": True}}
