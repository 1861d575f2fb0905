"""Finds the tags that a model writes around its reasoning, whatever they are called."""

import os
import re
from contextlib import suppress
from functools import cached_property

from megatron_ext.data.chat.rendering import ANSWER, ASKED, CONTENT, REASONING, USER, Options, Renderer
from megatron_ext.data.reading.records import BadRecord

# The fallbacks for a template that never shows a think block. They have the whitespace that models write and logs trim.
_USUAL_BLOCKS = [("<think>\n", "\n</think>\n\n"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "\n<channel|>")]
_BRACKETED = r"<[^<>\s]+>|\[[^\[\]\s]+\]|[^\w\s]{1,2}\w+[^\w\s]"
_SLASHED = r"[^\w\s]/[\w:]+[^\w\s]"
_THINKING_ON = {"enable_thinking": True, "thinking": True}
TAIL = 200
"""The number of trailing characters that is enough to hold a prompt's think tags, or an answer's stop token."""


class ThinkTags:
    """Recognises a template's own pair of think tags, and the usual ones.

    A tag is an `added` token, or a word in any brackets.
    """

    def __init__(self, renderer: Renderer, added: re.Pattern[str], options: Options) -> None:
        self._renderer, self._added = renderer, added
        self._tag = re.compile(f"{added.pattern}|{_BRACKETED}")
        thinking = Options(arguments=options.arguments | _THINKING_ON)
        self._own = self._learn(options) or self._learn(thinking) or self._block_cut_from_history(options)
        blocks = [*_USUAL_BLOCKS, self._own] if self._own else _USUAL_BLOCKS
        self._opens = "|".join(re.escape(opening.strip()) for opening, _ in blocks)
        self.closes = "|".join(re.escape(closing.strip()) for _, closing in blocks)
        self._run = rf"(?:(?:{self._opens}|{self.closes})\s*)+"

    @cached_property
    def block(self) -> tuple[str, str] | None:
        """The text that the model writes before and after its reasoning, or None if nothing shows that it reasons."""
        source = self._renderer.source().replace("\\n", "\n")
        for opening, closing in _USUAL_BLOCKS:
            if opening.strip() in source or closing.strip() in source:
                is_unspaced = opening.strip() in source and opening not in source
                return (opening.strip(), closing.strip()) if is_unspaced else (opening, closing)
        if self._own:
            opening, closing = self._own
            return opening, f"\n{closing}\n\n" if opening.endswith("\n") else closing
        return next((block for block in _USUAL_BLOCKS if self._added.match(block[1].strip())), None)

    def at_end(self, prompt: str) -> str:
        """Returns the think tags at the end of a prompt, which may open a think block or hold an empty one."""
        found = re.search(rf"{self._run}\Z", prompt[-TAIL:])
        return found[0] if found else ""

    def without_leading(self, text: str) -> str:
        return re.sub(rf"\A\s*{self._run}", "", text)

    def left_open(self, tags: str) -> bool:
        return bool(re.search(rf"(?:{self._opens})\s*\Z", tags))

    def shared_length(self, first: str, second: str) -> int:
        """Returns the length of the texts' common prefix, shortened so that it never ends inside a tag."""
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        if length == len(first):
            return length
        return next((tag.start() for tag in self._tag.finditer(first) if tag.start() < length < tag.end()), length)

    def _learn(self, options: Options) -> tuple[str, str] | None:
        """Learns the template's think tags.

        It compares an earlier answer that has no reasoning with an answer that has some, and then with a prompt.
        """
        with suppress(BadRecord):  # If the template refuses a plain exchange, the first answer reports it.
            plain = _before_content(self._renderer.render([USER, ANSWER, USER], options))
            reasoned = self._renderer.render([USER, ANSWER | {"reasoning_content": REASONING}], options)
            prompt = _before_content(self._renderer.prompt([USER], options))
            before, _, after = _before_content(reasoned).partition(REASONING)
            closing = self._first_tag(after)
            if not closing:
                return self._block_opened_by(prompt, plain, "")
            if closing not in before:  # Otherwise the tag ends every message, and reasoning is a separate message.
                return self._block_opened_by(before, plain, closing) or self._block_opened_by(prompt, plain, closing)
        return None

    def _block_opened_by(self, text: str, plain: str, closing: str) -> tuple[str, str] | None:
        """Returns the think tags that `text` opens and `plain` doesn't, or None.

        Both texts begin with the assistant header. `closing` is empty if the closing tag isn't known.
        """
        shared = self.shared_length(text, plain)
        opening, in_plain = text[shared:], self._first_tag(plain[shared:])
        if not opening.strip():  # The plain answer may have an empty block, and so share the opening tag.
            last = "".join(self._tag.findall(text)[-1:])
            is_empty_block = last and in_plain and in_plain == (closing or _slashed(last))
            return (text[text.rindex(last) :], in_plain) if is_empty_block else None
        if not (tag := self._first_tag(opening)):
            return None
        slashed = _slashed(tag)
        if not closing and (slashed in self._renderer.source() or self._added.fullmatch(slashed)):
            closing = slashed
        closing = closing or in_plain or (slashed if slashed.startswith("</") else "")
        return (opening.partition(closing)[0] or opening, closing) if closing else None

    def _block_cut_from_history(self, options: Options) -> tuple[str, str] | None:
        """Learns the tags from a template that never writes a think block, but strips one from earlier answers at its
        closing tag.
        """
        for closing in dict.fromkeys(re.findall(_SLASHED, self._renderer.source())):
            answer = ANSWER | {"content": REASONING + closing + CONTENT}
            with suppress(BadRecord):
                if REASONING not in self._renderer.render([USER, answer, USER, ANSWER], options):
                    return closing.replace("/", "", 1) + "\n", closing
        return None

    def _first_tag(self, text: str) -> str:
        found = self._tag.match(text.lstrip())
        return found[0] if found else ""


def _before_content(rendered: str) -> str:
    """Returns the rendered text between the user's message and the answer's content."""
    return rendered.partition(ASKED)[2].partition(CONTENT)[0]


def _slashed(tag: str) -> str:
    return re.sub(r"(?=\w)", "/", tag, count=1)
