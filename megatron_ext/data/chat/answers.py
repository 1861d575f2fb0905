"""Reconstructs the text that a model wrote from the message that a log holds for it.

Rendering the message with the chat template would not do, since templates trim content, drop reasoning and add empty
think blocks. Instead, the template renders an answer with markers for its content and reasoning, which shows what the
model writes around them. The logged text then replaces the markers, unchanged.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from megatron_ext.data.chat.rendering import ANSWER, ASKED, CONTENT, NAME, REASONING, USER, Options, Renderer
from megatron_ext.data.chat.thinking import TAIL, ThinkTags
from megatron_ext.data.chat.tokenising import Tokeniser
from megatron_ext.data.reading.messages import Message, expect, text_of
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError

NO_REASONING = (
    "an answer has no reasoning, though its prompt opens a think block. If it was written with thinking off, say so "
    "in data.template_args or the record's chat_template_kwargs"
)
UNASKED_REASONING = (
    "an answer has reasoning, though its prompt closes the think block. If it was written with thinking on, say so "
    "in data.template_args or the record's chat_template_kwargs"
)
LOST_REASONING = (
    "reasoning_content is left out, as the target has no tokens for a think block. To train on it, put it in the "
    "content as the target writes it"
)

_MARKS = re.compile(f"({CONTENT}|{REASONING})")


@dataclass(frozen=True)
class _Form:
    """An answer as the template writes it after the assistant header, with markers for its content and reasoning."""

    body: str
    stop: str


@dataclass(frozen=True)
class _Ending:
    """The text after the last answer's content.

    The model writes `closing` and `stop`, and the template adds `remainder`.
    """

    closing: str
    stop: str
    remainder: str | None
    """This is None if the stop token is the next turn's first token, and so is missing after the last turn."""


class AnswerFormat:
    """The format of a model's answers, as learnt from its chat template.

    `stop_ids` are the tokens at which a server ends an answer.
    """

    def __init__(self, renderer: Renderer, tokeniser: Tokeniser, options: Options, stop_ids: Collection[int]) -> None:
        self._renderer, self._options, self._added = renderer, options, tokeniser.added_pattern
        self._stops = {tokeniser.added[token] for token in stop_ids if token in tokeniser.added}
        # Both caches take the template's arguments as JSON, which is hashable.
        self._text_form, self._header = lru_cache(256)(self._learn_text_form), lru_cache(256)(self._learn_header)

    def written(self, message: Message, prompt: str, options: Options, cut_off: bool, notes: set[str]) -> str:
        """Returns the text that the model wrote after `prompt`, including the stop token unless `cut_off`.

        Any warnings about it are added to `notes`.
        """
        given = self._tags.at_end(prompt)
        content = _without_given(text_of(message["content"] or ""), given)
        reasoning, calls = message.get("reasoning_content", ""), message.get("tool_calls")
        if not (reasoning or calls) and self._is_raw(content):
            return content if cut_off else self._raw_with_stop(content)
        form = self._call_form(message, options) if calls else self._text_form(_as_json(options), bool(reasoning))
        if reasoning:
            body = self._with_reasoning(form.body, given, notes)
        else:
            body = self._tags.without_leading(form.body.removeprefix(given))
            if self._tags.left_open(given) and not cut_off and not re.search(self._tags.closes, content):
                notes.add(NO_REASONING)
        if not calls and (cut_off or self._closes_itself(content)):
            last = CONTENT if content or not cut_off else REASONING
            body = "".join(body.rpartition(last)[:2])
        return _fill(body + ("" if cut_off else form.stop), {CONTENT: content, REASONING: reasoning})

    def as_history(self, message: Message) -> Message:
        """Returns the message as history.

        If an answer still has the model's own markup, it is split into reasoning and content as a server would split
        it.
        """
        content = message["content"]
        if message["role"] != "assistant" or not isinstance(content, str):
            return message
        if self._closes_itself(content):
            content = content.removesuffix(self._closing_markup)
        if not self._is_raw(content):
            return {**message, "content": content}
        opening, _, rest = self._text_form(self._default_arguments, True).body.partition(REASONING)
        split = {**message, "content": content.partition(self._opening)[2]}
        if content.startswith(opening):
            split["reasoning_content"] = content.removeprefix(opening).partition(rest.partition(CONTENT)[0])[0]
        return split

    def is_rendered(self, text: str) -> bool:
        """Returns whether the chat template has already been applied to a prompt."""
        header = self._default_header.strip()
        untagged = text.removesuffix(self._tags.at_end(text)).rstrip()
        return bool(untagged.endswith(header) and self._added.search(header) and self._added.match(text))

    def user_opening(self) -> str:
        return self._renderer.render([USER], self._options).partition(ASKED)[0]

    @property
    def user_stop(self) -> str:
        """The token that ends a user turn, or "" if there is none."""
        found = self._added.search(self._default_header)
        return found[0] if found else ""

    @property
    def stop(self) -> str:
        """The token that ends an answer without a tool call, or "" if there is none."""
        return self._ending.stop

    @cached_property
    def _tags(self) -> ThinkTags:
        return ThinkTags(self._renderer, self._added, self._options)

    @cached_property
    def _ending(self) -> _Ending:
        try:
            last = self._after_header([ANSWER], self._options)
            followed = self._after_header([ANSWER, USER], self._options).partition(ASKED)[0]
            expect(CONTENT in last, "the chat template leaves out the answer")
        except BadRecord as error:
            raise UserError(f"On a plain exchange, {error}. Give a working one in data.chat_template.") from error
        last, followed = last.partition(CONTENT)[2], followed.partition(CONTENT)[2]
        tokens = list(self._added.finditer(last))
        if not tokens:
            opening = self._added.search(followed)
            return _Ending(followed[: opening.start()], opening[0], None) if opening else _Ending("", "", last)
        # A token that ends only the whole conversation comes after the turn's own.
        tokens = [token for token in tokens if followed.startswith(last[: token.end()])] or tokens
        stop = next((token for token in tokens if token[0] in self._stops), tokens[0])
        return _Ending(last[: stop.start()], stop[0], last[stop.end() :])

    @cached_property
    def _default_arguments(self) -> str:
        return _as_json(self._options)

    @cached_property
    def _default_header(self) -> str:
        return self._header(self._default_arguments)

    @cached_property
    def _opening(self) -> str:
        """The markup that the model writes before its content, such as gpt-oss's channel name.

        Most models write none.
        """
        opening = self._tags.without_leading(self._text_form(self._default_arguments, False).body).partition(CONTENT)[0]
        return opening if self._added.search(opening) else ""

    @cached_property
    def _closing_markup(self) -> str:
        """The markup that the model writes between its content and its stop token. Most models write none."""
        return self._ending.closing if self._added.search(self._ending.closing) else ""

    @cached_property
    def _markup(self) -> set[str]:
        return set(self._added.findall(self._text_form(self._default_arguments, True).body.partition(CONTENT)[0]))

    def _closes_itself(self, content: str) -> bool:
        return bool(self._closing_markup) and content.endswith(self._closing_markup)

    def _is_raw(self, content: str) -> bool:
        """Returns whether the content begins with the model's own markup, which means that no server has parsed it."""
        if not self._opening:
            return False
        first_word = "".join(content[:TAIL].split()[:1])
        return any(token in first_word for token in self._markup)

    def _raw_with_stop(self, content: str) -> str:
        if self._opening in content:
            return content.removesuffix(self._closing_markup) + self._ending.closing + self.stop
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
        return content + self._call_form({"content": "", "tool_calls": [call]}, self._options).stop

    def _with_reasoning(self, body: str, given: str, notes: set[str]) -> str:
        if REASONING not in body:
            if self._tags.block is None:
                notes.add(LOST_REASONING)
                return body
            opening, closing = self._tags.block
            body = opening + REASONING + closing + self._tags.without_leading(body)
        if self._tags.left_open(given):
            return body.removeprefix(given) if body.startswith(given) else body[body.index(REASONING) :]
        if given:
            notes.add(UNASKED_REASONING)
        return body

    def _learn_text_form(self, arguments: str, reasons: bool) -> _Form:
        answer = ANSWER | ({"reasoning_content": REASONING} if reasons else {})
        before = self._after_header([answer], Options(arguments=json.loads(arguments))).partition(CONTENT)[0]
        return _Form(before + CONTENT + self._ending.closing, self.stop)

    def _call_form(self, message: Message, options: Options) -> _Form:
        calls = message["tool_calls"]
        self._require_written(calls, options)
        answer = {"role": "assistant", "content": message["content"] and CONTENT, "tool_calls": calls}
        answer |= {"reasoning_content": REASONING} if "reasoning_content" in message else {}
        text, remainder = self._after_header([answer], options), self._ending.remainder
        if remainder is None:
            result = {"role": "tool", "tool_call_id": calls[0].get("id"), "content": ASKED}
            following = self._after_header([answer, result], options).removeprefix(text)
            stop = self._added.search(following.partition(ASKED)[0])
            text += following[: stop.end()] if stop else ""
        text = text.removesuffix(remainder or "")
        if message["content"] and CONTENT not in text:
            expect(not self._opening, "the chat template can't write content beside a tool call")
            text = CONTENT + text if REASONING not in text else self._with_content(text)
        at_the_end = (found[0] for found in self._added.finditer(text[-TAIL:]) if found.end() == found.endpos)
        stop_token = next(at_the_end, "")
        return _Form(text.removesuffix(stop_token), stop_token)

    def _with_content(self, text: str) -> str:
        """Inserts the content marker after the think block."""
        block_end = rf"{REASONING}\s*(?:(?:{self._tags.closes})\s*)?"
        return re.sub(block_end, lambda found: found[0] + CONTENT, text, count=1)

    def _require_written(self, calls: list[dict[str, Any]], options: Options) -> None:
        names = [f"{NAME}{index}{NAME}" for index in range(len(calls))]
        marked = [{**call, "function": {**call["function"], "name": n}} for call, n in zip(calls, names, strict=True)]
        text = self._after_header([{"role": "assistant", "content": None, "tool_calls": marked}], options)
        written = [name in text or _is_written_by_id(call, text) for call, name in zip(calls, names, strict=True)]
        what = "several tool calls in one turn" if written[0] else "a tool call"
        expect(
            all(written),
            f"the chat template can't write {what}: it shows neither the function's name nor an id that holds it. "
            "Give a template that can in data.chat_template",
        )

    def _learn_header(self, arguments: str) -> str:
        """Returns what the template writes between a user's text and the answer, up to any think tags."""
        asked = self._renderer.prompt([USER], Options(arguments=json.loads(arguments))).rpartition(ASKED)[2]
        return asked.removesuffix(self._tags.at_end(asked))

    def _after_header(self, messages: list[Message], options: Options) -> str:
        text = self._renderer.render([USER, *messages], options).partition(ASKED)[2]
        return text[self._tags.shared_length(self._header(_as_json(options)), text) :]


def _as_json(options: Options) -> str:
    return json.dumps(options.arguments, default=str)


def _is_written_by_id(call: dict[str, Any], text: str) -> bool:
    """Returns whether the text names the call through its id.

    Kimi writes a call as `functions.NAME:0`, which a server returns as the call's id.
    """
    call_id = str(call.get("id", ""))
    return call["function"]["name"] in call_id and call_id in text


def _without_given(content: str, given: str) -> str:
    """Removes the prompt's trailing think tags, `given`, from the start of the content.

    Logs often repeat them there.
    """
    tags = given.rstrip()
    if tags and content.lstrip().startswith(tags):
        return content.lstrip().removeprefix(tags).removeprefix(given.removeprefix(tags))
    return content


def _fill(form: str, texts: dict[str, str]) -> str:
    """Replaces the markers in `form` with `texts`.

    If a text begins or ends with whitespace, that replaces the template's whitespace on that side.
    """
    pieces = _MARKS.split(form)
    for index in range(1, len(pieces), 2):
        text = pieces[index] = texts[pieces[index]]
        if text[:1].isspace():
            pieces[index - 1] = pieces[index - 1].rstrip()
        if text[-1:].isspace():
            pieces[index + 1] = pieces[index + 1].lstrip()
    return "".join(pieces)
