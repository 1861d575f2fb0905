"""Converts every supported record shape to a `Conversation`."""

from dataclasses import replace
from typing import Any

from megatron_ext.data.config import ImageRules
from megatron_ext.data.reading.dialects import (
    chat_messages,
    chat_tools,
    system_text,
    with_inline_system,
    with_summary_as_reasoning,
)
from megatron_ext.data.reading.fields import (
    ANSWERS,
    CHATS,
    HOW_ASKED,
    RESPONSES,
    SHAPES,
    Fields,
    Names,
    note_ignored,
    plain,
)
from megatron_ext.data.reading.images import place_images, read_images
from megatron_ext.data.reading.logs import Reply, take_reply
from megatron_ext.data.reading.messages import (
    MESSAGE_FIELDS,
    RECORD_FIELDS,
    Conversation,
    Message,
    conversation_of,
    expect,
    filled,
    first,
    image_parts,
    only_text,
    parse_message,
    require_whole_text,
    unquoted,
    with_quoted_arguments,
)
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.data.reading.requests import open_record, take_settings, without_echo
from megatron_ext.errors import UserError

FAILED_REQUEST = "a request that failed or got an empty answer"
_DEFAULT_RULES = ImageRules()
_FLAGS = ("templated", "separate_turns", "logged", "chat_call")


def refusal(record: Record, error: BadRecord) -> UserError:
    advice = "" if record.first else " Fix it, or set data.on_bad_record=skip."
    return UserError(f"{record.where}: {error}.{advice}")


def parse(record: Record, notes: set[str], rules: ImageRules = _DEFAULT_RULES) -> Conversation:
    """Parses a record, and loads its images.

    Anything that the conversation leaves out of the record is added to `notes`. `rules` is `DataConfig.image_rules`.
    """
    conversation = parse_without_reading(record, notes)
    if image_parts(conversation.messages):
        read_images(conversation, record.folder, rules)
    return conversation


def record_of(conversation: Conversation) -> dict[str, Any]:
    """Returns a self-contained JSON object that `parse` reads back as an equal conversation."""
    record: dict[str, Any] = {"messages": list(map(_as_given, conversation.messages)), "tools": conversation.tools}
    if conversation.token_ids is not None:
        record = {"input_ids": conversation.token_ids, "loss_mask": conversation.loss_mask}
    elif not conversation.messages:
        record = {"text": conversation.text}
    flags = {name: getattr(conversation, name) for name in _FLAGS}
    unusual = {name: flag for name, flag in flags.items() if flag != getattr(Conversation, name)}
    unusual |= {"settings": conversation.settings} if conversation.settings else {}
    record |= {
        "source": conversation.group,
        "finish_reason": "length" if conversation.cut_off else None,
        "chat_template_kwargs": conversation.chat_template_kwargs or None,
        "reasoning_effort": conversation.reasoning_effort,
        HOW_ASKED: unusual or None,
    }
    return filled(record)


def _as_given(message: Message) -> Message:
    given = dict(message)
    if "tool_calls" in given:
        given["tool_calls"] = list(map(with_quoted_arguments, given["tool_calls"]))
    if "regenerated" in given:
        given["regenerated"] = _as_given(given["regenerated"])
    return given


def parse_without_reading(record: Record, notes: set[str]) -> Conversation:
    """Parses a record without loading its images, so each is still the bytes, path or URL that the record gives."""
    notes.update(record.notes)
    if isinstance(record.value, BadRecord):
        raise record.value
    expect(isinstance(record.value, dict), f"the record is a {type(record.value).__name__}, not an object")
    opened = open_record(record, notes)
    fields, given, logged = opened.fields, opened.given, opened.has_request
    shape = _shape(fields, given)
    if shape == "text" and "text" not in record.names:
        shape = _shape_beside_text(fields)
    if shape == "input_ids":
        conversation = conversation_of([], fields)
        conversation.token_ids, conversation.loss_mask = _tokens(fields)
    elif shape == "text":
        conversation = conversation_of([], fields)
        conversation.text = only_text(fields["text"])
    else:
        # A list in `input` holds the Responses API's items.
        logged |= shape == "input" and isinstance(fields[shape], list)
        asked = _asked(shape, fields, record.names, notes)
        # If the messages end in a question and there is a response field, even an empty one, the record is a logged
        # call.
        unanswered = bool(asked) and not _is_answer(asked[-1])
        logged |= shape in CHATS and unanswered and any(name in given for name in (*RESPONSES, "error"))
        conversation = _dialogue(shape, fields, asked, logged, record.names, notes)
    place_images(conversation, fields)
    if isinstance(flags := fields.pop(HOW_ASKED, None), dict):
        vars(conversation).update({name: bool(flags[name]) for name in _FLAGS if name in flags})
        conversation.settings |= flags["settings"] if isinstance(flags.get("settings"), dict) else {}
    note_ignored(fields, notes, read={shape, *RECORD_FIELDS})
    require_whole_text(conversation)
    return conversation


def models_of(record: Record) -> set[str]:
    """Returns the models that the record says wrote its answers.

    The response's model comes first, since a request may use an alias.
    """
    if not isinstance(record.value, dict):
        return set()
    opened = open_record(record, set())
    fields = opened.fields
    if "model" in record.names:
        return {str(opened.given["model"])} if opened.given.get("model") is not None else set()
    if adapter := fields.get("lora_path"):  # SGLang's response names the base model even when an adapter answered.
        return set(map(str, adapter)) if isinstance(adapter, list) else {str(adapter).strip()}
    messages = first(fields, *CHATS)
    reply = take_reply(fields, opened.has_request or messages is not None, set())
    if reply:
        named = [reply.model]
    else:
        named = [m.get("model") for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
    return {str(name).strip() for name in (named if any(named) else [fields.get("model")]) if name}


def _shape(fields: Fields, given: Fields) -> str:
    """Returns the name of the field that holds the prompt. `given` includes the null fields too."""
    for name in SHAPES:
        settings = name == "text" and isinstance(fields.get(name), dict)  # This is the Responses API's output format.
        if name in fields and fields[name] != [] and (fields[name] or name not in CHATS) and not settings:
            return name
    for name in SHAPES:
        expect(name not in given, f"its {name} is empty")
    expect("choices" not in fields and fields.get("object") != "response", "it is a response without its request")
    raise BadRecord(
        "the record has no messages, conversations, instruction, prompt, question, input, turns, request, text or "
        f"input_ids (it has {', '.join(name[:40] for name in list(fields)[:8]) or 'nothing'}); "
        "name the field to read, as in +data.fields.prompt=NAME"
    )


def _shape_beside_text(fields: Fields) -> str:
    """Returns the shape of a record that has a `text` field.

    Beside a question and its answer, `text` is the passage that the question is about, unless it only repeats them.
    """
    answer = next((name for name in ANSWERS if _is_text(fields.get(name)) and fields[name] != ""), None)
    if answer is None:
        return "text"
    text = only_text(fields["text"])
    question = next((name for name in ("question", "input", "request") if _is_text(fields.get(name))), None)
    if question is None:
        expect(
            str(fields[answer]).strip() in text,
            f"it has a text and, apart from it, its {answer}. If the text is the prompt, set +data.fields.prompt=text, "
            "and to train on the text alone, +data.fields.text=text",
        )
        return "text"
    if "context" not in fields and not (str(fields[question]).strip() in text and str(fields[answer]).strip() in text):
        fields["context"] = fields.pop("text")
    return question


def _asked(shape: str, fields: Fields, names: Names, notes: set[str]) -> list[Message]:
    value = fields[shape]
    if shape in CHATS:
        return chat_messages(unquoted(value, shape), names, notes)
    if shape == "turns":
        turns = fields[shape] = unquoted(value, shape)
        expect(isinstance(turns, list), "turns must be a list")
        return chat_messages([turn if isinstance(turn, dict) else _turn("user", turn) for turn in turns], names, notes)
    if isinstance(value, list) and shape != "instruction":
        return chat_messages(list(map(with_summary_as_reasoning, value)), names, notes)
    parts = [value]
    if "input" in fields and (shape == "instruction" or (shape == "question" and _is_text(fields["input"]))):
        parts.append(fields.pop("input"))
    passages = fields["context"] if isinstance(fields.get("context"), list) else [fields.get("context")]
    if all(isinstance(passage, str) for passage in passages):
        parts += passages
        del fields["context"]
    return [*_history(fields, names, notes), _turn("user", "\n\n".join(filter(None, map(only_text, parts))))]


def _history(fields: Fields, names: Names, notes: set[str]) -> list[Message]:
    """Returns the earlier turns in the `history` field, which holds either question and answer pairs or messages."""
    history = fields.get("history")
    if isinstance(history, str) and history.startswith(("[[", "[{", "[]")):
        history = unquoted(history, "history")
    if not isinstance(history, list):
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [turn for asked, answer in history for turn in (_turn("user", asked), _turn("assistant", answer))]
    if not all(isinstance(turn, dict) for turn in history):
        return []
    del fields["history"]
    return chat_messages(history, names, notes)


def _dialogue(
    shape: str, fields: Fields, asked: list[Message], logged: bool, names: Names, notes: set[str]
) -> Conversation:
    """Builds a chat conversation.

    In a log, the request's messages are only context, since the target wrote only the response.
    """
    answered = (asked and _is_answer(asked[-1])) or any(_is_text(fields.get(name)) for name in ("completion", "output"))
    # Beside an answer, a `result` or a `status` field is a dataset's grade for it, and not a server's response.
    from_server = logged or not answered or isinstance(fields.get("response"), dict)
    reply = take_reply(fields, logged or shape in CHATS, notes) if from_server else None
    if reply is None:
        answer = _answer(shape, fields, asked, names, notes)
        logged |= shape in CHATS and bool(answer)
        if logged and not answer and fields.pop("error", None):
            reply = Reply()
    if reply is not None:
        logged, reply = True, without_echo(reply, fields)
    is_raw = bool(reply and reply.raw and shape == "prompt")
    settings = take_settings(fields, is_raw) if logged else {}
    if reply is not None:
        asked, answer = _logged_exchange(fields, asked, reply, notes)
    is_anthropic = logged and shape in CHATS and ("system" in fields or bool(reply and reply.anthropic))
    asked = [*_system(shape, fields, asked, is_anthropic), *asked]
    if is_anthropic:
        asked = with_inline_system(asked)
    if logged:
        asked = [message | {"weight": 0} if _is_answer(message) else message for message in asked]
    conversation = _conversation(shape, fields, [*asked, *answer], notes)
    return replace(
        conversation, logged=logged, chat_call=logged and shape != "prompt", templated=not is_raw, settings=settings
    )


def _conversation(shape: str, fields: Fields, messages: list[Message], notes: set[str]) -> Conversation:
    expect(messages, f"its {shape} is empty")
    for message in messages:
        note_ignored(message, notes, read=MESSAGE_FIELDS, prefix="messages.")
    conversation = conversation_of([parse_message(message) for message in messages], fields)
    conversation.tools = chat_tools(conversation.tools or [], responses_api=shape == "input") or None
    conversation.separate_turns &= shape == "turns"
    return conversation


def _answer(shape: str, fields: Fields, asked: list[Message], names: Names, notes: set[str]) -> list[Message]:
    if shape == "turns":
        return []
    if shape in CHATS:
        # Beside messages, an `answer` field is a reference for grading. If the messages end in an answer, a response
        # field only repeats it.
        candidates = [name for name in ANSWERS if name != "answer" and asked and not _is_answer(asked[-1])]
        usual: tuple[str, ...] = ()
    else:
        usual = ("output", "response") if shape == "instruction" else ("completion", "response")
        candidates = [*usual, *ANSWERS]
    for name in candidates:
        if name in fields and (name in usual or _is_text(fields[name])):
            answer = fields.pop(name)
            return chat_messages(answer, names, notes) if isinstance(answer, list) else [_turn("assistant", answer)]
    return []


def _logged_exchange(
    fields: Fields, asked: list[Message], reply: Reply, notes: set[str]
) -> tuple[list[Message], list[Message]]:
    answer = chat_messages(reply.items, {}, notes)
    if not answer:
        notes.add(FAILED_REQUEST)
        return asked, []
    if reply.cut_off:
        fields["finish_reason"] = "length"
    if asked and _is_answer(asked[-1]):
        last, replied = parse_message(asked[-1]), parse_message(answer[-1])
        # The logger appended the answer to the request.
        appended = all(last.get(key) == replied.get(key) for key in ("content", "tool_calls"))
        expect(appended, "the request ends in an assistant's message, and a response that continues one can't be used")
        asked = asked[:-1]
    return asked, answer


def _system(shape: str, fields: Fields, asked: list[Message], is_anthropic: bool) -> list[Message]:
    """Returns the system message that the record's `system` or `instructions` field adds, if any.

    In a dataset, a system message overrides that field. A server shows the model both, unless one is a logger's copy of
    the other.
    """
    if shape == "input" and fields.get("instructions"):
        return [_turn("system", fields.pop("instructions"))]
    if not (system := system_text(fields.get("system"))):
        return []
    has_its_own = asked and _role(asked[0]) in ("system", "developer")
    if has_its_own and not (is_anthropic and system_text(asked[0].get("content")) != system):
        return []
    del fields["system"]
    return [_turn("system", system)]


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _role(message: Message) -> str:
    return plain(str(first(message, "role", "from")))


def _is_answer(message: Message) -> bool:
    return _role(message) == "assistant" or parse_message(message)["role"] == "assistant"


def _is_text(value: Any) -> bool:
    return type(value) in (str, int, float)


def _tokens(fields: Fields) -> tuple[list[int], list[int]]:
    names = ("input_ids", "loss_mask", "assistant_masks", "completion_mask", "labels", "attention_mask")
    lists = {name: unquoted(fields.pop(name), name) for name in names if name in fields}
    ids, mask = lists["input_ids"], first(lists, "loss_mask", "assistant_masks", "completion_mask")
    expect(isinstance(ids, list) and all(type(token) is int for token in ids), "input_ids must list whole numbers")
    if mask is None and isinstance(lists.get("labels"), list):
        mask = [label != -100 for label in lists["labels"]]
    kept = lists.get("attention_mask", [1] * len(ids))
    for name, flags in (("loss_mask", mask), ("attention_mask", kept)):
        fits = isinstance(flags, list) and len(flags) == len(ids) and all(flag in (0, 1) for flag in flags)
        expect(fits, f"{name} must hold a 0 or 1 for each of the input_ids")
    unpadded = [index for index, flag in enumerate(kept) if flag]
    return [ids[index] for index in unpadded], [int(mask[index]) for index in unpadded]
