"""Tokens and loss masks from a model's own chat template.

An answer is found by rendering the conversation up to its start and up to its end, and seeing how much of the whole
text each rendering gives. Message text is never searched, so text that looks like a special token can't mislead it.
"""

import itertools
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from megatron_ext.data.config import DataConfig
from megatron_ext.data.messages import Conversation, Message
from megatron_ext.data.records import BadRecord
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import digest

_MARK = "@@megatron-eagle@@"
_MARKED_USER = {"role": "user", "content": _MARK}
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}
_USER = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    mask: np.ndarray
    """True where the token is the assistant's."""


@dataclass(frozen=True)
class _Ending:
    """What a template writes after an answer: the part that the model generates, then the part that it is given."""

    generated: str
    given: str

    def cut(self, text: str) -> str:
        """Without what follows the last answer, even if that isn't the usual opening of a user's turn."""
        if text.endswith(self.given):
            return text.removesuffix(self.given)
        return text[: text.rfind(self.generated) + len(self.generated)]


class ChatFormat:
    """A tokenizer with its chat template, or a base model's tokenizer without one."""

    def __init__(self, tokenizer: Any, config: DataConfig, vocab_size: int | None = None) -> None:
        """`vocab_size` is the model's, which need not be the tokenizer's."""
        self.tokenizer, self._vocab_size = tokenizer, vocab_size or len(tokenizer)
        self.arguments = config.template_args
        self.template = tokenizer.chat_template
        if config.chat_template is not None:
            path = Path(config.chat_template).expanduser()
            require(path.is_file(), f"data.chat_template={path} is not a file. Give the path of a Jinja template.")
            self.template = path.read_text(encoding="utf-8-sig")
        self._own_template = self.template if config.chat_template else None

    @cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        return digest(
            [
                tokenizer.backend_tokenizer.to_str(),
                tokenizer.special_tokens_map,
                self.template,
                self.arguments,
                self._vocab_size,
            ]
        )

    def encode(self, conversation: Conversation) -> Example:
        if conversation.token_ids is not None:
            return Example(self._known(conversation.token_ids), np.array(conversation.loss_mask, bool))
        templated = bool(self.template and conversation.messages)
        text, spans = self._chat(conversation) if templated else self._plain(conversation)
        encoded = self.tokenizer(text, add_special_tokens=not templated, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        for start, end in spans:
            mask |= (starts < end) & (ends > start)
        return Example(self._known(encoded["input_ids"]), mask)

    def prompt(self, conversation: Conversation) -> list[int]:
        """What a server is sent to get the conversation's first answer. Of plain text, the first half."""
        if not conversation.messages:
            example = self.encode(conversation)
            given = len(list(itertools.takewhile(np.logical_not, example.mask)))
            return example.tokens[: given if given > 1 else (len(example.tokens) + 1) // 2].tolist()
        asked = list(itertools.takewhile(lambda message: message["role"] != "assistant", conversation.messages))
        if not any(message["role"] == "user" for message in asked):
            raise BadRecord("no user message comes before the first answer")
        return self.request(asked, conversation.tools)

    def request(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        """The tokens after which the model writes its next answer."""
        if not self.template:
            return self.tokenizer.encode(self._plain(Conversation(messages))[0], verbose=False)
        return self._tokens(self._render(messages, tools, open_turn=True))

    def user_opening(self) -> list[int]:
        """The tokens after which a user's first message stands. A chat model goes on by writing one."""
        require(self.template, "A base model can't write its own prompts. Give data.train or generate.prompts.")
        return self._tokens(self._until_mark([_MARKED_USER], None))

    def end_of_turn_ids(self) -> set[int]:
        closing = self._tokens(self._endings[0].generated) if self.template else []
        return set(closing[-1:])

    def _known(self, ids: list[int]) -> np.ndarray:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise BadRecord(f"its tokens go outside the target's vocabulary of {self._vocab_size}")
        return np.array(ids, np.int32)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _plain(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        if conversation.text is not None:
            return conversation.text, [(0, len(conversation.text))]
        if [message["role"] for message in conversation.messages] not in (["user"], ["user", "assistant"]):
            raise BadRecord("the target has no chat template for these turns; give one in data.chat_template")
        text = "".join(message["content"] for message in conversation.messages)
        return text, [(len(conversation.messages[0]["content"]), len(text))]

    def _chat(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        tools = conversation.tools
        answers = [turn for turn, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        messages = conversation.messages[: answers[-1] + 1] if answers else conversation.messages
        text = self._render(messages, tools).removesuffix(self._endings[0].given)
        spans = [
            (self._answer_start(text, messages[:turn], tools), self._answer_end(text, messages[: turn + 1], tools))
            for turn in answers
            if turn > 0  # An opening greeting answers nothing.
        ]
        return text.removesuffix(self._endings[0].generated) if conversation.cut_off else text, spans

    def _answer_start(self, text: str, before: list[Message], tools: list[Any] | None) -> int:
        views = [self._render(before, tools, open_turn=True)]
        if not text.startswith(views[0]):  # The template rewrites turns once they are history.
            views.append(self._until_mark([*before, _MARKED_ANSWER, _USER], tools))
        return max(len(os.path.commonprefix([text, view])) for view in views)  # noqa: RUF071

    def _answer_end(self, text: str, through: list[Message], tools: list[Any] | None) -> int:
        as_last, as_history = self._endings
        view = self._render(through, tools).removesuffix(as_last.given)
        for follower in ("user", "tool"):  # It reads otherwise once something follows.
            if not text.startswith(view):
                view = as_history.cut(self._until_mark([*through, {"role": follower, "content": _MARK}], tools))
        if not text.startswith(view):
            raise BadRecord(f"the chat template rewrites message {len(through)} so that its end can't be found")
        return len(view)

    @cached_property
    def _endings(self) -> tuple[_Ending, _Ending]:
        """How an answer ends as the last turn, and when a user's turn follows."""
        try:
            last = self._render([_USER, _MARKED_ANSWER], None)
            followed = self._until_mark([_USER, _MARKED_ANSWER, _MARKED_USER], None)
        except BadRecord as error:
            raise UserError(f"On a plain exchange, {error}. Give a working one in data.chat_template.") from error
        return self._ending(last.partition(_MARK)[2]), self._ending(followed.partition(_MARK)[2])

    def _ending(self, tail: str) -> _Ending:
        """The model generates up to the first special token, which stops it."""
        stops = [(tail.find(token), token) for token in self.tokenizer.get_added_vocab() if token.strip()]
        end = min((start + len(token) for start, token in stops if start >= 0), default=0)
        return _Ending(tail[:end], tail[end:])

    def _until_mark(self, messages: list[Message], tools: list[Any] | None) -> str:
        text, mark, _ = self._render(messages, tools).rpartition(_MARK)
        if not mark:
            raise BadRecord("the chat template leaves out a message's content")
        return text

    def _render(self, messages: list[Message], tools: list[Any] | None, open_turn: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._own_template,
                add_generation_prompt=open_turn,
                tokenize=False,
                **self.arguments,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRecord(f"the chat template refuses the conversation ({one_line(error)})") from error
