"""Converts a conversation to the tokens that a server reads and writes for it. docs/tokens.md gives the rule."""

import inspect
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.data.chat.answers import AnswerFormat
from megatron_ext.data.chat.images import OTHER_TOKENS, ImageFormat, Images
from megatron_ext.data.chat.rendering import USER, Options, Renderer
from megatron_ext.data.chat.rows import FOREIGN_IDS, LoggedTurns, Rows, Turn, add_stored_turns, stored_prompts, turns_of
from megatron_ext.data.chat.settings import require_same_images, require_same_text, require_same_tokens
from megatron_ext.data.chat.tokenising import RowBuilder, Tokeniser
from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.messages import Conversation, Message, expect, image_parts, is_answer, text_of
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import require
from megatron_ext.files import digest, file_digest

NO_TEMPLATE = (
    "the target has no chat template, so the answer follows its prompt as plain text, with no roles or stop token. "
    "That is right for a base model. For a chat model, give its template in data.chat_template"
)
_THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")


def chat_template(tokenizer: Any, config: DataConfig) -> Any:
    """Returns `data.chat_template`'s text, or else the tokenizer's template, its dict of templates, or None."""
    if config.chat_template is None:
        return tokenizer.chat_template
    path = Path(config.chat_template).expanduser()
    require(path.is_file(), f"data.chat_template={path} is not a file. Give the path of a Jinja template.")
    return path.read_text(encoding="utf-8-sig")


class ChatFormat:
    """A tokenizer with its chat template, or a base model's tokenizer without one."""

    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        vocab_size: int | None = None,
        stop_ids: Collection[int] = (),
        today: date | None = None,
        context_length: int | None = None,
        images: ImageFormat | None = None,
    ) -> None:
        """`vocab_size`, `stop_ids` and `context_length` come from the model.

        `today` is the date for a template that prints one.
        """
        self.tokenizer, self._vocab_size = tokenizer, vocab_size or len(tokenizer)
        self.tokeniser = Tokeniser(tokenizer)
        self.images = images
        """The model's image format, or None if it takes no images."""
        self.context_length = context_length or sys.maxsize
        self.arguments, self.template = config.template_args, chat_template(tokenizer, config)
        self._today = today or date.today()
        self._renderer = Renderer(tokenizer, self.template if config.chat_template else None, self._today, images)
        stop_ids = {*stop_ids, tokenizer.eos_token_id}
        self._answers = AnswerFormat(self._renderer, self.tokeniser, Options(arguments=self.arguments), stop_ids)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tokenizer, the template and its arguments."""
        special = self.tokenizer.special_tokens_map
        return digest([_definition(self.tokenizer), special, self.template, self.arguments, self._vocab_size])

    @property
    def circumstances(self) -> list[str]:
        """The other things that affect the tokens: the stop token, and the date if the template prints it."""
        dated = "strftime_now" in str(self.template)
        return [self._answers.stop, self._today.isoformat() if dated else ""] if self.template else []

    @property
    def own_code(self) -> str:
        """A digest of the source file of the publisher's own `apply_chat_template`, or "" if there is none."""
        method = self._renderer.own_code
        return file_digest(Path(inspect.getfile(method))) if method else ""

    def encode(self, conversation: Conversation, max_length: int = sys.maxsize) -> Rows:
        """Tokenises a conversation into training rows, none longer than `max_length` or the model's context."""
        rows, messages = Rows(min(max_length, self.context_length), self._vocab_size), conversation.messages
        has_images = self._has_images(messages, conversation)
        if conversation.settings and (turns := turns_of(conversation)):
            # This refuses settings that we can't reproduce.
            self.request_text(messages[: turns[-1].index], conversation)
        if not messages:
            rows.from_ids = conversation.token_ids is not None
            rows.add(*self._unstructured(conversation))
        elif turns := add_stored_turns(rows, turns_of(conversation), self.tokeniser):
            add = self._add_completion if self.is_plain(messages, conversation) else self._add_logged
            add(rows, conversation, turns)
        if has_images:
            for turn, prompt in [] if FOREIGN_IDS in rows.notes else stored_prompts(turns_of(conversation)):
                expect(
                    self.holds_images(prompt, messages[: turn.index]),
                    f"its prompt_token_ids give an image other tokens than the target's processor does. {OTHER_TOKENS}",
                )
            rows.examples = [replace(row, images=self.images_in(row.tokens, messages)) for row in rows.examples]
        return rows

    def images_in(self, tokens: Sequence[int] | np.ndarray, messages: Sequence[Message]) -> Images:
        """Returns the images in a row or a prompt that was made from the messages, or from a prefix of them."""
        return self.images.placed(tokens, messages) if self.images and image_parts(messages) else ()

    def holds_images(self, prompt: Sequence[int], messages: Sequence[Message]) -> bool:
        """Returns whether a server's prompt for the messages has each image's tokens as our processor writes them."""
        return len(self.images_in(prompt, messages)) == len(image_parts(messages))

    def prompt(self, conversation: Conversation, last: bool = False) -> list[int]:
        """Returns the prompt that a server gets for the first answer, or with `last`, for the last one.

        If the messages end in a tool result, the prompt includes them all. For plain text or token ids, it is the
        leading unsupervised tokens, or else the first half.
        """
        messages = conversation.messages
        if not messages:
            tokens, mask = self._unstructured(conversation)
            expect(all(0 <= token < self._vocab_size for token in tokens), "its tokens go outside the vocabulary")
            given = next((index for index, supervised in enumerate(mask) if supervised), len(mask))
            return tokens[: given if given > 1 else (len(tokens) + 1) // 2]
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        expect(users, "there is no user message or prompt to answer")
        answers = [index for index in range(users[0], len(messages)) if is_answer(messages[index])]
        if conversation.separate_turns:
            messages = messages[: users[0] + 1]
        elif answers and messages[-1]["role"] != "tool":
            messages = messages[: answers[-1 if last else 0]]
        while messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not self.template:  # A server with its own prompt code, as for DeepSeek-V3.2, may have logged the ids.
            stored = {turn.index: ids for turn, ids in stored_prompts(turns_of(conversation))}.get(len(messages))
            if stored and all(0 <= token < self._vocab_size for token in stored):
                return stored
        return self.request(messages, conversation)

    def request(self, messages: Sequence[Message], conversation: Conversation) -> list[int]:
        """Returns the prompt tokens for answering `messages`, with the conversation's tools and template arguments."""
        return self._tokens_of(self.request_text(messages, conversation), messages, conversation)

    def request_text(self, messages: Sequence[Message], conversation: Conversation) -> str:
        has_images = self._has_images(messages, conversation)
        if not has_images and self.is_plain(messages, conversation):
            text = self._plain_prompt(messages, conversation)
        else:
            text = self._renderer.prompt(self._as_history(messages), self._options(conversation))
        if settings := conversation.settings:
            require_same_text(settings, self._renderer.source(conversation.tools) if self.template else None)
            require_same_tokens(settings, text, self._tokens_of(text, messages, conversation), self.tokenizer)
            if has_images and self.images:
                require_same_images(settings, self.images)
        return text

    def history(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages as a client of the chat API would send them back."""
        return self._as_history(self._renderer.with_system_first(messages))

    def is_plain(self, messages: Sequence[Message], conversation: Conversation) -> bool:
        """Returns whether the prompt is raw text, because there is no template or it has been applied already."""
        if not (self.template and conversation.templated):
            return True
        return _is_exchange(messages) and self._answers.is_rendered(text_of(messages[0]["content"] or ""))

    def user_opening(self) -> list[int]:
        """Returns the tokens that come before the first user message. A chat model continues them by writing one."""
        require(self.template, "A base model can't write its own prompts. Give data.train or generate.prompts.")
        return self.tokeniser.encode(self._answers.user_opening())

    def end_of_turn_ids(self) -> set[int]:
        return set(self.tokeniser.encode(self._answers.stop)[-1:]) if self.template else set()

    def end_of_user_turn_ids(self) -> set[int]:
        return set(self.tokeniser.encode(self._answers.user_stop)[-1:]) if self.template else set()

    def _as_history(self, messages: Sequence[Message]) -> list[Message]:
        return [self._answers.as_history(message) for message in messages]

    def _tokens_of(self, prompt: str, messages: Sequence[Message], conversation: Conversation) -> list[int]:
        plain = self.is_plain(messages, conversation)
        return self.tokeniser.encode_document(prompt)[0] if plain else self.tokeniser.encode(prompt)

    def _has_images(self, messages: Sequence[Message], conversation: Conversation) -> bool:
        """Returns whether the messages have images, and refuses them if the model can't be given any."""
        if not image_parts(messages):
            return False
        expect(self.images, "it has an image, and the target reads only text")
        expect(
            not self.is_plain(messages, conversation),
            "it has an image, which only a chat template can place. Give the messages as they were before one was "
            "applied, and if the target has none, set data.chat_template",
        )
        return True

    def _options(self, conversation: Conversation) -> Options:
        effort = conversation.reasoning_effort
        if conversation.settings.get("thinking") == "disabled":
            effort = self._effort_without_thinking
        return Options(conversation.tools, _with_effort(self.arguments | conversation.chat_template_kwargs, effort))

    @cached_property
    def _effort_without_thinking(self) -> str:
        """The reasoning effort that vLLM uses for Anthropic's `thinking: disabled`.

        It is `none`, or `low` if the template refuses `none` or treats it as a thinking effort.
        """

        def prompt(effort: str) -> str | None:
            try:
                return self._renderer.prompt([USER], Options(arguments=_with_effort(self.arguments, effort)))
            except BadRecord:
                return None

        without = prompt("none")
        return "low" if without is None or without in map(prompt, _THINKING_EFFORTS) else "none"

    def _unstructured(self, conversation: Conversation) -> tuple[list[int], Sequence[int]]:
        if conversation.token_ids is not None:
            return conversation.token_ids, conversation.loss_mask or []
        return self.tokeniser.encode_document(conversation.text or "")

    def _add_logged(self, rows: Rows, conversation: Conversation, turns: Sequence[Turn]) -> None:
        options = self._options(conversation)
        LoggedTurns(
            self._as_history(conversation.messages),
            turns,
            self.tokeniser,
            render=lambda messages: self._renderer.prompt(messages, options),
            write=lambda turn, prompt: self._answers.written(turn.answer, prompt, options, turn.cut_off, rows.notes),
        ).add_to(rows)

    def _add_completion(self, rows: Rows, conversation: Conversation, turns: Sequence[Turn]) -> None:
        prompt, turn = self._plain_prompt(conversation.messages, conversation), turns[0]
        row = RowBuilder(self.tokeniser, prompt, self.tokeniser.encode_document(prompt)[0])
        if self.template and self._answers.is_rendered(prompt):
            options = self._options(conversation)
            row.add_answer(self._answers.written(turn.answer, prompt, options, turn.cut_off, rows.notes))
        else:
            row.add_answer(text_of(turn.answer["content"] or ""))
        if conversation.templated and not self.template:
            rows.notes.add(NO_TEMPLATE)
        rows.add(row.tokens, row.mask)

    def _plain_prompt(self, messages: Sequence[Message], conversation: Conversation) -> str:
        is_chat = conversation.chat_call or conversation.tools or any(map(_needs_markup, messages))
        expect(
            _is_exchange(messages) and (self.template or not is_chat),
            "the target has no chat template for these turns; give the server's format in data.chat_template",
        )
        return text_of(messages[0]["content"] or "")


def _with_effort(arguments: dict[str, Any], effort: str | None) -> dict[str, Any]:
    """Adds a reasoning effort to the template arguments. In vLLM, any effort but `none` also enables thinking."""
    if effort is None:
        return arguments
    return {"enable_thinking": effort != "none", **arguments, "reasoning_effort": effort}


def _needs_markup(message: Message) -> bool:
    return "reasoning_content" in message or "tool_calls" in message


def _definition(tokenizer: Any) -> Any:
    """Returns everything that defines the tokenizer.

    For one that is written in Python, as Kimi's is, that includes the files in its folder.
    """
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer.to_str()
    folder = Path(tokenizer.name_or_path)
    paths = {*folder.glob("tokeniz*"), *(folder / name for name in tokenizer.vocab_files_names.values())}
    return [tokenizer.get_vocab(), [file_digest(path) for path in sorted(paths) if path.is_file()]]


def _is_exchange(messages: Sequence[Message]) -> bool:
    return [message["role"] for message in messages[:3]] in (["user"], ["user", "assistant"])
