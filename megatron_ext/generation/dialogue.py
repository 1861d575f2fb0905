"""Tracks one conversation while it is generated: what to ask the model next, and the replies so far."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

from megatron_ext.data.reading.messages import Conversation, Message, expect, is_answer, with_quoted_arguments
from megatron_ext.files import digest

SELF_WRITTEN = "self-written"
UNASKED = "next_prompt_tokens"
"""The field, in the row of a dialogue that ended early, with the length of the prompt that was too long."""
_PROMPT_ATTEMPTS = 4
_WANTED = {"role": "assistant"}
_EARLIER_ANSWER_FIELDS = ("prompt_shared", "prompt_token_ids", "token_ids", "regenerated", "finish_reason")


@dataclass(frozen=True)
class Reply:
    """The model's message, with its prompt and answer token ids if the server returns them."""

    message: Message
    cut_off: bool
    prompt_ids: list[int] | None = None
    ids: list[int] | None = None


class Dialogue:
    """Regenerates the answers of the conversation `given`. With `needs_prompt`, the model first writes the user
    message.

    A new answer normally replaces the given one. In an agent's trace, though, the logged tool results depend on the
    logged calls. So the logged answers stay as context, and each new answer is stored beside the one that it
    corresponds to.
    """

    def __init__(self, index: int, seed: int, given: Conversation, needs_prompt: bool = False, where: str = "") -> None:
        """`where` is the conversation's file and line."""
        self.index, self.given, self.needs_prompt, self.where = index, given, needs_prompt, where
        self._unasked = self._answered = 0
        self.messages: list[Message] = []
        self._script = deque([] if needs_prompt else _script_of(given))
        self._seed, self._requests, self._cut_off = seed, 0, False
        self.last_ids: list[int] = []
        """The token ids of the latest prompt and its answer."""
        self._advance()

    @property
    def done(self) -> bool:
        return not self._script and not self.needs_prompt

    @property
    def script(self) -> list[Message]:
        """The given messages that remain.

        Each assistant message marks an answer to generate, unless its weight is 0.
        """
        return list(self._script)

    @property
    def last_request(self) -> list[Message]:
        """The messages before the last answer, as far as they are known yet."""
        return [*self.messages, *itertools.takewhile(lambda message: message != _WANTED, self._script)]

    @property
    def request_seed(self) -> int:
        return int(digest([self._seed, self.index, self._requests])[:7], 16)

    @property
    def request_fields(self) -> dict[str, Any]:
        fields = {key: getattr(self.given, key) for key in ("tools", "chat_template_kwargs", "reasoning_effort")}
        return {key: value for key, value in fields.items() if value}

    def take(self, reply: Reply) -> None:
        self._requests += 1
        if self.needs_prompt:
            self._take_prompt(reply)
        else:
            self._take_answer(reply)
            self._answered = len(self.messages)
        self._advance()

    def abandon(self) -> None:
        self.messages, self._script, self.needs_prompt = [], deque(), False

    def end_before(self, prompt_tokens: int) -> None:
        """Ends the dialogue at its last answer, if it has one, because the next prompt has too many tokens."""
        self.messages, self._script, self._unasked = self.messages[: self._answered], deque(), prompt_tokens

    def row(self) -> dict[str, Any]:
        source = {} if self.given.group is None else {"source": self.given.group}
        messages = [message if is_answer(message) else in_openai_form(message) for message in self.messages]
        ending: dict[str, Any] = {"finish_reason": "length" if self._cut_off else "stop"}
        ending |= {UNASKED: self._unasked} if self._unasked else {}
        return {"index": self.index, **source, "messages": messages, **self.request_fields, **ending}

    def _take_prompt(self, reply: Reply) -> None:
        prompt = reply.message["content"].strip()
        if prompt and (not reply.cut_off or self._requests == _PROMPT_ATTEMPTS):
            self._script.extend([{"role": "user", "content": prompt}, _WANTED])
        self.needs_prompt = not self._script and self._requests < _PROMPT_ATTEMPTS

    def _take_answer(self, reply: Reply) -> None:
        logged, answer = self._script.popleft(), reply.message | self._ids_of(reply)
        self._cut_off = reply.cut_off
        if logged != _WANTED:
            answer |= {"finish_reason": "length"} if reply.cut_off else {}
            self.messages.append({**logged, "weight": 0, "regenerated": answer})
            return
        self.messages.append(answer)
        # Nothing can follow a truncated answer, or a tool call that nobody runs.
        if reply.cut_off or "tool_calls" in answer:
            self._script.clear()

    def _ids_of(self, reply: Reply) -> dict[str, Any]:
        """Returns the reply's token id fields.

        The prompt's ids omit the prefix that it shares with the previous prompt and answer.
        """
        if not (reply.prompt_ids and reply.ids):
            return {}
        pairs = zip(self.last_ids, reply.prompt_ids, strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.last_ids = reply.prompt_ids + reply.ids
        return {"prompt_shared": shared, "prompt_token_ids": reply.prompt_ids[shared:], "token_ids": reply.ids}

    def _advance(self) -> None:
        while self._script and not is_answer(self._script[0]):
            self.messages.append(self._script.popleft())


def in_openai_form(message: Message) -> Message:
    """Returns a parsed message with its tool calls' arguments as JSON strings again, and an id for each call that had
    none.
    """
    if "tool_calls" not in message:
        return message
    calls = [{"id": f"call{n:05}"} | with_quoted_arguments(call) for n, call in enumerate(message["tool_calls"])]
    return {**message, "tool_calls": calls}


def _script_of(conversation: Conversation) -> list[Message]:
    """Returns the given messages, with the marker `_WANTED` at the end and in place of each answer to be replaced."""
    messages = conversation.messages
    expect(any(message["role"] == "user" for message in messages), "there is no user message or prompt to answer")
    if conversation.separate_turns:
        return [
            turn for message in messages for turn in ([message, _WANTED] if message["role"] == "user" else [message])
        ]
    end = max(index for index, message in enumerate(messages) if message["role"] in ("user", "tool")) + 1
    is_trace = any(message["role"] == "tool" for message in messages)
    script: list[Message] = []
    asked = False
    for message in messages[:end]:
        kept = {key: value for key, value in message.items() if key not in _EARLIER_ANSWER_FIELDS}
        if message["role"] != "assistant":
            script.append(kept)
            asked = asked or message["role"] in ("user", "tool")
            continue
        if asked and is_answer(message.get("regenerated", message)):
            script.append({key: value for key, value in kept.items() if key != "weight"} if is_trace else _WANTED)
        elif is_trace or script[-1:] != [_WANTED]:  # Otherwise, this message is the rest of an answer that is replaced.
            script.append({**kept, "weight": 0})
        asked = False
    instructions = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages[end:]))
    return [*script, *instructions, _WANTED]
