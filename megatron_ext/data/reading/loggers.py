"""Maps the records of LiteLLM, Langfuse, OpenTelemetry and SGLang onto a request and its response.

To read another logger's records, add its table to `_LOGGERS`.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.data.reading.dialects import CALL_ITEMS, chat_messages
from megatron_ext.data.reading.fields import CHATS, HOW_ASKED, SHAPES, Fields, Names, value_at
from megatron_ext.data.reading.logs import lists_objects, object_in
from megatron_ext.data.reading.messages import CutText, NotACall, expect, filled, first, only_text, unquoted
from megatron_ext.data.reading.records import Record, decode_json

type Place = tuple[str, ...] | Callable[[Fields], Any]
"""The location of a value in a record: the first of these paths that is not empty, or a function that finds it."""


@dataclass(frozen=True)
class Logger:
    """Describes how one logger records a model call."""

    wrote: Callable[[Fields], bool]
    """Returns whether this logger wrote the record."""
    is_call: Callable[[Fields], bool]
    """Returns whether the record is a call of a language model, and not something else that the logger records."""
    request: tuple[str, ...]
    """The paths to the request, or to just its messages or its prompt."""
    response: Place
    settings: dict[str, Place]
    """The request's other fields, under OpenAI's names. `extra_body` is an object that holds any number of them."""
    failed: Callable[[Fields], Any] = lambda _: False
    is_raw: Callable[[Fields], bool] = lambda _: False
    """Returns whether the prompt was sent without a chat template."""
    keeps_bare_text: bool = False
    """True if the logged request is always the prompt's text, and never a string of JSON."""
    tokens: Callable[[Fields], Fields | None] = lambda _: None
    """Returns the call as `input_ids` and a `loss_mask`. It is used when the logger kept no text of the prompt."""
    remedy: str = "have the logger keep it whole"


_OPENS_MESSAGES = re.compile(r'\s*\[?\s*\{\s*"(role|messages)"')
_LITELLM_CALL = re.compile("a?(completion|text_completion|responses|anthropic_messages)|")
"""Matches LiteLLM's call types. An asynchronous one begins with "a", and a call that failed in the proxy has none."""
_LANGFUSE_STEPS = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_LANGFUSE_TYPES = ("GENERATION", *_LANGFUSE_STEPS)
_SGLANG_KEEPS = 1024
"""By default, SGLang logs only this many items from either end of a longer text or list."""
_SGLANG_BESIDES_TEXT = ("session_params", "input_embeds", "image_data", "audio_data", "video_data")
_SGLANG_REMEDY = "start SGLang with --log-requests-level 3"


def _has_any(record: Fields, *names: str) -> bool:
    return any(name in record for name in names)


def _is_sglang_call(record: Fields) -> bool:
    is_health_check = str(record.get("rid")).startswith("HEALTH_CHECK")
    only_reads = value_at(record, "out.embedding") or value_at(record, "out.meta_info.finish_reason.length") == 0
    return record["event"] == "request.finished" and not (is_health_check or only_reads)


def _sglang_response(record: Fields) -> Fields:
    found = {path: value_at(record, path) for path in ("obj.text", "obj.input_ids", "out.text", "out.output_ids")}
    for path, value in found.items():
        middle = value[_SGLANG_KEEPS:-_SGLANG_KEEPS] if isinstance(value, str | list) else None
        if middle in ("...", ["..."]):
            raise CutText(f"SGLang cut the middle out of its {path}; {_SGLANG_REMEDY}")
    ids, written = found["out.output_ids"], value_at(record, "out.meta_info.completion_tokens")
    if value_at(record, "obj.stream") and isinstance(ids, list) and isinstance(written, int) and len(ids) < written:
        raise CutText("SGLang logged only its stream's last chunk; start it without --incremental-streaming-output")
    choice = {
        "text": found["out.text"],
        "token_ids": ids,
        "prompt_token_ids": found["obj.input_ids"],
        "finish_reason": value_at(record, "out.meta_info.finish_reason.type"),
        "matched_stop": value_at(record, "out.meta_info.finish_reason.matched"),
    }
    return {"choices": [choice]}


def _sglang_tokens(record: Fields) -> Fields | None:
    """Returns the call as token ids and a loss mask.

    When a request asks for several answers, SGLang logs only token ids for each.
    """
    choice = _sglang_response(record)["choices"][0]
    prompt, answer = choice["prompt_token_ids"], choice["token_ids"]
    read_more = any(value_at(record, f"obj.{name}") for name in _SGLANG_BESIDES_TEXT)
    if read_more or not (isinstance(prompt, list) and isinstance(answer, list)):
        return None
    return {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}


def _langfuse_finish_reason(record: Fields) -> Any:
    """Returns the call's finish reason.

    Langfuse keeps one only for a stream, so an answer that used up its token limit counts as cut off.
    """

    def inside(*names: str) -> Fields:
        return object_in(_found(record, names)) or {}

    limit = first(inside("model_parameters", "modelParameters"), "max_completion_tokens", "max_tokens")
    written = inside("usage_details", "usageDetails", "usage").get("output")
    return "length" if limit and str(limit) == str(written) else inside("metadata").get("finish_reason")


def _is_span(record: Fields) -> bool:
    attributes = record.get("attributes")
    if not isinstance(attributes, dict) or _has_any(record, *SHAPES):
        return False
    has_id = _found(record, ("spanId", "span_id", "context.span_id"))
    return bool(has_id) or any(name.startswith("gen_ai.") for name in attributes)


def _operation(span: Fields) -> Any:
    attributes = span["attributes"]
    return attributes.get("gen_ai.operation.name") or ("gen_ai.input.messages" in attributes and "chat")


def _span_finish_reason(span: Fields) -> Any:
    reasons = _decoded(span["attributes"].get("gen_ai.response.finish_reasons"))
    return reasons[0] if isinstance(reasons, list) and reasons else None


def _wraps_messages(record: Fields) -> bool:
    """Returns whether the record is a generic trace, with the messages as `input` and the answer as `output`."""
    given = record.get("input")
    if given is None or any(record.get(name) for name in SHAPES[: SHAPES.index("input")]):
        return False
    if isinstance(given, list):
        return lists_objects(given, "role") and isinstance(record.get("output"), dict)
    asked = _decoded(given)
    return lists_objects(asked.get("messages") if isinstance(asked, dict) else asked, "role")


_LITELLM = Logger(
    wrote=lambda record: "call_type" in record and _has_any(record, "model_parameters", "proxy_server_request"),
    is_call=lambda record: bool(_LITELLM_CALL.fullmatch(str(record["call_type"] or ""))),
    request=("proxy_server_request", "messages"),
    response=("response",),
    settings={
        "extra_body": ("model_parameters",),
        # LiteLLM moves Anthropic's `system` into the messages. An empty one still shows which API was called.
        "system": lambda record: "" if str(record["call_type"]).endswith("anthropic_messages") else None,
    },
    failed=lambda record: record.get("status") == "failure",
    is_raw=lambda record: str(record["call_type"]).endswith("text_completion"),
    remedy="set LiteLLM's store_prompts_in_spend_logs",
)
_LANGFUSE = Logger(
    wrote=lambda record: record.get("type") in _LANGFUSE_TYPES and _has_any(record, "trace_id", "traceId"),
    is_call=lambda record: record["type"] == "GENERATION",
    request=("input",),
    response=("output",),
    settings={
        "extra_body": ("model_parameters", "modelParameters"),
        "model": ("provided_model_name", "providedModelName", "model"),
        "finish_reason": _langfuse_finish_reason,
    },
    failed=lambda record: record.get("level") == "ERROR",
)
_OPENTELEMETRY = Logger(
    wrote=_is_span,
    is_call=lambda span: _operation(span) in ("chat", "text_completion", "generate_content"),
    request=("attributes.gen_ai.input.messages",),
    response=("attributes.gen_ai.output.messages",),
    settings={
        "model": ("attributes.gen_ai.response.model", "attributes.gen_ai.request.model"),
        "system": lambda span: unquoted(span["attributes"].get("gen_ai.system_instructions"), "the instructions"),
        "tools": ("attributes.gen_ai.tool.definitions",),
        "temperature": ("attributes.gen_ai.request.temperature",),
        "finish_reason": _span_finish_reason,
    },
    failed=lambda span: span["attributes"].get("error.type"),
    is_raw=lambda span: _operation(span) == "text_completion",
    remedy="set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
)
_SGLANG = Logger(
    wrote=lambda record: "obj" in record and str(record.get("event")).startswith("request."),
    is_call=_is_sglang_call,
    request=("obj.text",),
    response=_sglang_response,
    settings={
        "temperature": ("obj.sampling_params.temperature",),
        # The log names no model, and the base model must be told apart from its adapters.
        "model": lambda _: "default",
        **{name: (f"obj.{name}",) for name in ("lora_path", *_SGLANG_BESIDES_TEXT)},
    },
    is_raw=lambda _: True,
    keeps_bare_text=True,
    tokens=_sglang_tokens,
    remedy=_SGLANG_REMEDY,
)
_ANY_TRACE = Logger(
    wrote=_wraps_messages, is_call=lambda _: True, request=("input",), response=("output",), settings={}
)
_LOGGERS = (_LITELLM, _LANGFUSE, _OPENTELEMETRY, _SGLANG, _ANY_TRACE)


def request_and_response(record: Fields, names: Names) -> Fields | None:
    """Converts a logger's record to a request and its response.

    Returns None if no known logger wrote the record, or if `data.fields` takes the prompt from elsewhere in it.
    """
    if lists_objects(record.get("attributes"), "key"):
        record = record | {"attributes": _from_otlp({"kvlistValue": {"values": record["attributes"]}})}
    logger = next((logger for logger in _LOGGERS if logger.wrote(record)), None)
    if logger is None:
        return None
    if _found(record, tuple(path for name in SHAPES if (path := names.get(name)) and path not in logger.request)):
        return None
    if not logger.is_call(record):
        raise NotACall
    settings = filled({name: _found(record, place) for name, place in logger.settings.items()})
    settings = (object_in(settings.pop("extra_body", None)) or {}) | settings
    asked = _found(record, logger.request)
    if not asked and (tokens := logger.tokens(record)):
        return settings | tokens | {HOW_ASKED: {"logged": True}}
    if not asked:
        raise CutText(f"the logger left out its {' and '.join(logger.request)}; {logger.remedy}")
    failed = bool(logger.failed(record))
    response = None if failed else _response(_found(record, logger.response))
    asked = asked if logger.keeps_bare_text else _whole(asked, "request")
    request = settings | _request(asked, response, logger.is_raw(record))
    return {"request": request, "response": response, "error": failed or None}


def _found(record: Fields, place: Place) -> Any:
    if callable(place):
        return place(record)
    values = (value_at(record, path) for path in place)
    return next((value for value in values if value not in (None, "", "{}", {}, [])), None)


def _decoded(value: Any) -> Any:
    """Returns the list or object that a string of JSON holds, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return decode_json(value)
    return value


def _whole(value: Any, what: str) -> Any:
    """Decodes a JSON value. Raises `CutText` for messages whose JSON breaks off, since a limit on the field's length
    has cut them.
    """
    decoded = _decoded(value)
    if isinstance(decoded, str) and _OPENS_MESSAGES.match(decoded):
        raise CutText(f"the JSON of its {what} breaks off; raise the logger's limit on a field's length")
    return decoded


def _request(asked: Any, response: Any, is_raw: bool) -> Fields:
    """Returns a request that has the logged input under the field name that its API uses."""
    if isinstance(asked, dict):
        request = object_in(asked.get("body")) or asked
        expect(
            request.keys() & {*CHATS, "input", "prompt"},
            "its request has no messages, input or prompt; name the field to read, as in +data.fields.prompt=PATH",
        )
        return request
    if is_raw:
        if lists_objects(asked, "role"):
            expect(len(asked) == 1, "it is a text completion with several prompts")
            asked = only_text(chat_messages(asked, {}, set())[0].get("content"))
        return {"prompt": asked, HOW_ASKED: {"templated": False}}
    is_responses_api = lists_objects((object_in(response) or {}).get("output"), "type")
    return {"messages" if isinstance(asked, list) and not is_responses_api else "input": asked}


def _response(given: Any) -> Any:
    """Wraps the bare messages, blocks or items that some loggers keep in a response.

    An answer that is any other JSON stays text.
    """
    answer = _whole(given, "response")
    if isinstance(given, dict) and given.keys() == {"text"}:
        return given["text"]
    items = answer if isinstance(answer, list) else [answer]
    if not (items and all(isinstance(item, dict) for item in items)):
        return given
    kinds = [item.get("type") for item in items]
    if any(kind in ("reasoning", *CALL_ITEMS) for kind in kinds):
        return {"output": items}
    if all(kind in ("text", "thinking", "redacted_thinking", "tool_use") for kind in kinds) and answer is items:
        return {"role": "assistant", "content": items}
    if all(item.get("role") == "assistant" for item in items) and answer is items:
        return {"choices": [{"message": item, "finish_reason": item.get("finish_reason")} for item in items]}
    return given


def split_export(record: Record) -> Iterator[Record]:
    """Yields each span of a line that an OpenTelemetry collector exported, and any other record as it is."""
    if not (isinstance(record.value, dict) and "resourceSpans" in record.value):
        yield record
        return
    level: list[Any] = [record.value]
    for name in ("resourceSpans", "scopeSpans", "spans"):
        lists = (outer.get(name) for outer in level if isinstance(outer, dict))
        level = [inner for listed in lists if isinstance(listed, list) for inner in listed]
    for span in level:
        yield replace(record, value={"attributes": {}} | span if isinstance(span, dict) else span)


def _from_otlp(value: Any) -> Any:
    """Converts an OTLP JSON value to a plain one. OTLP wraps each value in an object that names its type."""
    match value:
        case {"kvlistValue": {"values": list(pairs)}}:
            return {str(pair.get("key")): _from_otlp(pair.get("value")) for pair in pairs if isinstance(pair, dict)}
        case {"arrayValue": {"values": list(items)}}:
            return list(map(_from_otlp, items))
        case {"arrayValue": _}:
            return []
        case {"intValue": str(digits)} if re.fullmatch(r"-?\d{1,19}", digits):
            return int(digits)
    return next(iter(value.values()), None) if isinstance(value, dict) else value
