"""Brings every record shape that users have to one `Conversation`."""

import json
from typing import Any

from megatron_ext.data.messages import (
    Conversation,
    Message,
    expect,
    filled,
    first,
    parse_message,
    parse_tools,
    text_of,
    turn_of,
    unquoted,
)
from megatron_ext.data.records import BadRecord, Record
from megatron_ext.errors import UserError


def refusal(record: Record, error: BadRecord) -> UserError:
    return UserError(f"{record.where}: {error}. Mend it, or set data.on_bad_record=skip.")


def parse(record: Record) -> Conversation:
    if isinstance(record.value, BadRecord):
        raise record.value
    expect(isinstance(record.value, dict), f"the record is a {type(record.value).__name__}, not an object")
    row = filled(record.value)
    group = first(row, "source", "category")
    conversation = Conversation(group=None if group is None else str(group))
    conversation.cut_off = row.get("finish_reason") == "length"
    if messages := _messages(row):
        if row.get("system") and messages[0]["role"] != "system":
            messages.insert(0, turn_of("system", row["system"]))
        conversation.messages, conversation.tools = messages, parse_tools(row.get("tools"))
    elif "input_ids" in row:
        conversation.token_ids, conversation.loss_mask = _tokens(row)
    else:
        expect(
            "text" in row,
            "the record has no messages, conversations, instruction, prompt, turns, text or input_ids "
            f"(it has {', '.join(list(row)[:8]) or 'nothing'})",
        )
        conversation.text = text_of(row["text"])
    try:
        json.dumps(vars(conversation), ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise BadRecord("the text is not valid UTF-8; save the file in that encoding") from error
    return conversation


def _messages(row: dict[str, Any]) -> list[Message]:
    for key in ("messages", "conversations", "conversation"):
        if row.get(key):
            return _chat(unquoted(row[key], key))
    if "instruction" in row:
        parts = [text_of(row[key]) for key in ("instruction", "input") if key in row]
        return _exchange("\n\n".join(filter(None, parts)), first(row, "output", "response"))
    if "turns" in row:
        expect(isinstance(row["turns"], list), "turns must be a list")
        return [parse_message(turn) if isinstance(turn, dict) else turn_of("user", turn) for turn in row["turns"]]
    if "prompt" in row:
        return _exchange(row["prompt"], first(row, "completion", "response"))
    return []


def _exchange(prompt: Any, answer: Any) -> list[Message]:
    sides = [(role, side) for role, side in (("user", prompt), ("assistant", answer)) if side is not None]
    return [turn for role, side in sides for turn in (_chat(side) if isinstance(side, list) else [turn_of(role, side)])]


def _chat(messages: Any) -> list[Message]:
    expect(isinstance(messages, list), "the messages must be a list")
    return [parse_message(message) for message in messages]


def _tokens(row: dict[str, Any]) -> tuple[list[int], list[int]]:
    ids, mask = row["input_ids"], first(row, "loss_mask", "assistant_masks", "completion_mask")
    expect(isinstance(ids, list) and all(type(token) is int for token in ids), "input_ids must list whole numbers")
    if mask is None and isinstance(row.get("labels"), list):
        mask = [label != -100 for label in row["labels"]]
    kept = row.get("attention_mask", [1] * len(ids))
    for name, flags in (("loss_mask", mask), ("attention_mask", kept)):
        fits = isinstance(flags, list) and len(flags) == len(ids) and all(flag in (0, 1) for flag in flags)
        expect(fits, f"{name} must hold a 0 or 1 for each of the input_ids")
    unpadded = [index for index, flag in enumerate(kept) if flag]
    return [ids[index] for index in unpadded], [int(mask[index]) for index in unpadded]
