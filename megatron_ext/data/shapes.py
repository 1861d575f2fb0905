"""Brings every record shape that users have to one `Conversation`."""

import json
from typing import Any

from megatron_ext.data.dialects import chat_messages, chat_tool, system_text
from megatron_ext.data.fields import ANSWERS, CHATS, RESPONSES, SHAPES, Names, note_ignored, plain, renamed
from megatron_ext.data.logs import Reply, lift_request, lift_settings, take_reply
from megatron_ext.data.messages import (
    MESSAGE_FIELDS,
    ROW_FIELDS,
    Conversation,
    Message,
    conversation_of,
    expect,
    filled,
    first,
    parse_message,
    text_of,
    unquoted,
)
from megatron_ext.data.records import BadRecord, Record
from megatron_ext.errors import UserError

Row = dict[str, Any]
"""A record's fields. Whatever reads an optional one removes it, so that the rest can be named as ignored."""


def refusal(record: Record, error: BadRecord) -> UserError:
    advice = "" if record.first else " Mend it, or set data.on_bad_record=skip."
    return UserError(f"{record.where}: {error}.{advice}")


def parse(record: Record, notes: set[str]) -> Conversation:
    """Adds to `notes` what the conversation leaves out of the record."""
    notes.update(record.notes)
    if isinstance(record.value, BadRecord):
        raise record.value
    expect(isinstance(record.value, dict), f"the record is a {type(record.value).__name__}, not an object")
    given = renamed(record.value, record.names, notes)
    row = filled(given)
    logged = lift_request(row)
    shape = _shape(row, given)
    if shape == "text" and "text" not in record.names:
        shape = _shape_beside_text(row)
    if shape == "input_ids":
        conversation = conversation_of([], row)
        conversation.token_ids, conversation.loss_mask = _tokens(row)
    elif shape == "text":
        conversation = conversation_of([], row)
        conversation.text = text_of(row["text"])
    else:
        logged |= shape == "input" and isinstance(row[shape], list)  # The Responses API's items.
        asked = _asked(shape, row, record.names, notes)
        # Only a log has a response, even an empty one, to messages that end in a question.
        unanswered = bool(asked) and not _is_answer(asked[-1])
        logged |= shape in CHATS and unanswered and any(name in given for name in (*RESPONSES, "error"))
        conversation = _dialogue(shape, row, asked, logged, record.names, notes)
    note_ignored(row, notes, read={shape, *ROW_FIELDS})
    try:
        json.dumps(vars(conversation), ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise BadRecord("the text is not valid UTF-8; save the file in that encoding") from error
    return conversation


def models_of(record: Record) -> set[str]:
    """The models that a record says wrote its answers. The response counts first: a request may use an alias."""
    if not isinstance(record.value, dict):
        return set()
    row = filled(renamed(record.value, record.names, set()))
    if "model" in record.names:
        return {str(row["model"])} if "model" in row else set()
    logged = lift_request(row)
    messages = first(row, *CHATS)
    reply = take_reply(row, logged or messages is not None, set())
    if reply:
        named = [reply.model]
    else:
        named = [m.get("model") for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
    return {str(name).strip() for name in (named if any(named) else [row.get("model")]) if name}


def _shape(row: Row, given: Row) -> str:
    """The field that holds what was asked. `given` has the empty fields too."""
    for name in SHAPES:
        settings = name == "text" and isinstance(row.get(name), dict)  # The Responses API's output format.
        if name in row and row[name] != [] and (row[name] or name not in CHATS) and not settings:
            return name
    for name in SHAPES:
        expect(name not in given, f"its {name} is empty")
    expect("choices" not in row and row.get("object") != "response", "it is a response without its request")
    raise BadRecord(
        "the record has no messages, conversations, instruction, prompt, question, input, turns, request, text or "
        f"input_ids (it has {', '.join(name[:40] for name in list(row)[:8]) or 'nothing'}); "
        "name the field to read, as in +data.fields.prompt=NAME"
    )


def _shape_beside_text(row: Row) -> str:
    """Beside a question and its answer, `text` is the passage asked about, unless it just repeats them."""
    answer = next((name for name in ANSWERS if _is_text(row.get(name)) and row[name] != ""), None)
    if answer is None:
        return "text"
    text = text_of(row["text"])
    question = next((name for name in ("question", "input", "request") if _is_text(row.get(name))), None)
    if question is None:
        expect(
            str(row[answer]).strip() in text,
            f"it has a text and, apart from it, its {answer}. If the text is the prompt, set +data.fields.prompt=text, "
            "and to train on the text alone, +data.fields.text=text",
        )
        return "text"
    if "context" not in row and not (str(row[question]).strip() in text and str(row[answer]).strip() in text):
        row["context"] = row.pop("text")
    return question


def _asked(shape: str, row: Row, names: Names, notes: set[str]) -> list[Message]:
    value = row[shape]
    if shape in CHATS:
        return chat_messages(unquoted(value, shape), names, notes)
    if shape == "turns":
        turns = row[shape] = unquoted(value, shape)
        expect(isinstance(turns, list), "turns must be a list")
        return chat_messages([turn if isinstance(turn, dict) else _turn("user", turn) for turn in turns], names, notes)
    if isinstance(value, list) and shape != "instruction":
        return chat_messages(value, names, notes)
    parts = [value]
    if "input" in row and (shape == "instruction" or (shape == "question" and _is_text(row["input"]))):
        parts.append(row.pop("input"))
    passages = row["context"] if isinstance(row.get("context"), list) else [row.get("context")]
    if all(isinstance(passage, str) for passage in passages):
        parts += passages
        del row["context"]
    return [*_history(row, names, notes), _turn("user", "\n\n".join(filter(None, map(text_of, parts))))]


def _history(row: Row, names: Names, notes: set[str]) -> list[Message]:
    """Earlier turns, as pairs of a question and its answer, or as messages."""
    history = row.get("history")
    if isinstance(history, str) and history.startswith(("[[", "[{", "[]")):
        history = unquoted(history, "history")
    if not isinstance(history, list):
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [turn for asked, answer in history for turn in (_turn("user", asked), _turn("assistant", answer))]
    if not all(isinstance(turn, dict) for turn in history):
        return []
    del row["history"]
    return chat_messages(history, names, notes)


def _dialogue(shape: str, row: Row, asked: list[Message], logged: bool, names: Names, notes: set[str]) -> Conversation:
    """What a log's request holds is context: only the response to it was the target's."""
    answered = (asked and _is_answer(asked[-1])) or any(_is_text(row.get(name)) for name in ("completion", "output"))
    # Beside an answer, a `result` or a `status` is a data set's verdict on it.
    from_server = logged or not answered or isinstance(row.get("response"), dict)
    reply = take_reply(row, logged or shape in CHATS, notes) if from_server else None
    if reply is None:
        answer = _answer(shape, row, asked, names, notes)
        logged |= shape in CHATS and bool(answer)
        if logged and not answer and row.pop("error", None):
            reply = Reply()
    if reply is not None:
        asked, answer = _logged_exchange(row, asked, reply, notes)
    if logged or reply is not None:
        lift_settings(row)
        asked = [message | {"weight": 0} if _is_answer(message) else message for message in asked]
    messages = [*_system(shape, row, asked), *asked, *answer]
    expect(messages, f"its {shape} is empty")
    for message in messages:
        note_ignored(message, notes, read=MESSAGE_FIELDS, prefix="messages.")
    conversation = conversation_of([parse_message(message) for message in messages], row)
    conversation.tools = conversation.tools and [chat_tool(tool, flat=shape == "input") for tool in conversation.tools]
    conversation.separate_turns &= shape == "turns"
    conversation.templated = not (reply and reply.raw and shape == "prompt")
    return conversation


def _answer(shape: str, row: Row, asked: list[Message], names: Names, notes: set[str]) -> list[Message]:
    if shape == "turns":
        return []
    if shape in CHATS:
        # Beside messages, an `answer` is a reference to grade by, and a response to an answer repeats it.
        fields = [name for name in ANSWERS if name != "answer" and asked and not _is_answer(asked[-1])]
        usual: tuple[str, ...] = ()
    else:
        usual = ("output", "response") if shape == "instruction" else ("completion", "response")
        fields = [*usual, *ANSWERS]
    for name in fields:
        if name in row and (name in usual or _is_text(row[name])):
            answer = row.pop(name)
            return chat_messages(answer, names, notes) if isinstance(answer, list) else [_turn("assistant", answer)]
    return []


def _logged_exchange(
    row: Row, asked: list[Message], reply: Reply, notes: set[str]
) -> tuple[list[Message], list[Message]]:
    answer = chat_messages(reply.items, {}, notes)
    if not answer:
        notes.add("a request that failed or got an empty answer")
        return asked, []
    if reply.cut_off:
        row["finish_reason"] = "length"
    if asked and _is_answer(asked[-1]):
        last, replied = parse_message(asked[-1]), parse_message(answer[-1])
        appended = all(last.get(key) == replied.get(key) for key in ("content", "tool_calls"))  # By the logger.
        expect(appended, "the request ends in an assistant's message, and a response that continues one can't be used")
        asked = asked[:-1]
    return asked, answer


def _system(shape: str, row: Row, asked: list[Message]) -> list[Message]:
    if shape == "input" and row.get("instructions"):
        return [_turn("system", row.pop("instructions"))]
    if row.get("system") and not (asked and _role(asked[0]) in ("system", "developer")):
        return [_turn("system", system_text(row.pop("system")))]
    return []


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _role(message: Message) -> str:
    return plain(str(first(message, "role", "from")))


def _is_answer(message: Message) -> bool:
    return _role(message) == "assistant" or parse_message(message)["role"] == "assistant"


def _is_text(value: Any) -> bool:
    return type(value) in (str, int, float)


def _tokens(row: Row) -> tuple[list[int], list[int]]:
    names = ("input_ids", "loss_mask", "assistant_masks", "completion_mask", "labels", "attention_mask")
    lists = {name: unquoted(row.pop(name), name) for name in names if name in row}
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
