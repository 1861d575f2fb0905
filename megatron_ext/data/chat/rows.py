"""Lays out a conversation's answers in training rows. Each appears once, after the prompt that a server feeds for it.

Answers stay in one row for as long as each prompt begins with the row so far.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from megatron_ext.data.chat.images import Images, keyed
from megatron_ext.data.chat.tokenising import RowBuilder, Tokeniser
from megatron_ext.data.reading.messages import Conversation, Message, is_answer, text_of
from megatron_ext.data.reading.records import BadRecord

FOREIGN_IDS = (
    "the stored token ids don't spell the answer's text, so the text is tokenised instead. Another tokenizer wrote "
    "them, or the record was edited"
)
_SHORT_HISTORY = 16
"""A history of up to this many messages is rendered in full."""


@dataclass(frozen=True)
class Example:
    """One training row: tokens and their loss mask."""

    tokens: np.ndarray
    mask: np.ndarray
    """The loss mask, which is True for the assistant's tokens."""
    images: Images = ()

    @property
    def key(self) -> np.ndarray:
        """A key for comparing rows. Two keys agree only as far as both the rows' tokens and their images do."""
        return keyed(self.tokens, self.images)


@dataclass
class Rows:
    """The rows of one record, each within `max_length` tokens."""

    max_length: int
    vocab_size: int
    examples: list[Example] = field(default_factory=list)
    cut: bool = False
    """True if part of an answer lies beyond `max_length`."""
    from_ids: bool = False
    """True if the record's own token ids were used, and not its text."""
    notes: set[str] = field(default_factory=set)
    """Warnings for the user about how the record was read."""

    def add(self, tokens: Sequence[int], mask: Sequence[int]) -> None:
        supervised = np.array(mask, bool)
        supervised[:1] = False  # Nothing comes before the first token to predict it from.
        self.cut |= bool(supervised[self.max_length :].any())
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise BadRecord(f"its tokens go outside the target's vocabulary of {self.vocab_size}")
        if len(kept := np.flatnonzero(supervised[: self.max_length])):
            end = kept[-1] + 1  # Tokens after the last answer would cost target compute and add no loss.
            self.examples.append(Example(np.array(tokens[:end], np.int32), supervised[:end].copy()))


@dataclass(frozen=True)
class Turn:
    """An answer and its position, which is after the first `index` messages."""

    index: int
    answer: Message
    cut_off: bool


def turns_of(conversation: Conversation) -> list[Turn]:
    """Returns a turn for each assistant message, using the regenerated answer if `generate` stored one.

    An assistant message that opens the conversation answers nothing, so it gets no turn.
    """
    given = [(index, m) for index, m in enumerate(conversation.messages) if m["role"] == "assistant" and index]
    answers = [(index, message.get("regenerated", message)) for index, message in given]
    return [
        Turn(index, answer, "finish_reason" in answer or (conversation.cut_off and index == given[-1][0]))
        for index, answer in answers
    ]


def add_stored_turns(rows: Rows, turns: Sequence[Turn], tokeniser: Tokeniser) -> list[Turn]:
    """Adds the answers that have stored token ids to the rows.

    Returns the other turns, which must still be tokenised.
    """
    stored = [turn.answer for turn in turns if "token_ids" in turn.answer]
    if not _ids_are_usable(stored, tokeniser, rows.vocab_size):
        rows.notes.add(FOREIGN_IDS)
        return [turn for turn in turns if is_answer(turn.answer)]
    tokens: list[int] = []
    mask: list[bool] = []
    for answer in stored:
        shared, prompt = answer["prompt_shared"], answer["prompt_token_ids"]
        repeated = len(tokens) - shared
        if tokens[shared:] == prompt[:repeated]:
            prompt = prompt[repeated:]
        else:
            rows.add(tokens[: rows.max_length], mask[: rows.max_length])
            del tokens[shared:]
            mask = [False] * shared
        tokens += prompt + answer["token_ids"]
        mask += [False] * len(prompt) + [is_answer(answer)] * len(answer["token_ids"])
        rows.cut |= is_answer(answer) and len(tokens) > rows.max_length
    if stored:
        rows.from_ids = True
        rows.add(tokens[: rows.max_length], mask[: rows.max_length])
    return [turn for turn in turns if is_answer(turn.answer) and "token_ids" not in turn.answer]


def stored_prompts(turns: Sequence[Turn]) -> Iterator[tuple[Turn, list[int]]]:
    """Yields each turn that has stored token ids, with the ids of its whole prompt."""
    tokens: list[int] = []
    for turn in turns:
        if "token_ids" in turn.answer:
            prompt = tokens[: turn.answer["prompt_shared"]] + turn.answer["prompt_token_ids"]
            yield turn, prompt
            tokens = prompt + turn.answer["token_ids"]


def _ids_are_usable(answers: Sequence[Message], tokeniser: Tokeniser, vocab_size: int) -> bool:
    length = 0
    for answer in answers:
        ids = answer["prompt_token_ids"] + answer["token_ids"]
        if answer["prompt_shared"] > length or not 0 <= min(ids) <= max(ids) < vocab_size:
            return False
        length = answer["prompt_shared"] + len(ids)
        written = tokeniser.decode(answer["token_ids"])
        if not all(_spells(written, text_of(answer.get(key) or "")) for key in ("reasoning_content", "content")):
            return False
    return True


def _spells(written: str, text: str) -> bool:
    """Returns whether the decoded ids, `written`, match the logged text.

    The match is loose, because a server's text lacks the markup and tool calls that it parsed out, and has its spaces
    and broken bytes repaired.
    """
    remaining = iter(written)
    return text in written or all(letter in remaining for letter in text if letter.isalnum())


class LoggedTurns:
    """Builds rows from answers that were logged as text.

    `render` returns the prompt for a history, and `write` returns a turn's answer to a prompt.

    Rendering every turn's whole history would take quadratic time. So in a long conversation, the text between two
    answers is taken from an abridged history: the opening messages and the last exchanges. One full rendering then
    checks the finished row, and if it disagrees, the row is built again without abridging.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        turns: Sequence[Turn],
        tokeniser: Tokeniser,
        render: Callable[[Sequence[Message]], str],
        write: Callable[[Turn, str], str],
    ) -> None:
        self._messages, self._turns, self._tokeniser, self._write = messages, turns, tokeniser, write
        answered = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        self._first = first = answered[0]
        self._answer_before = {later: earlier for earlier, later in itertools.pairwise([first, *answered])}
        # This renders the prompt after `end` messages, leaving out those between the first answer and `start`.
        self._prompt = lru_cache(4)(lambda start, end: render([*messages[:first], *messages[start:end]]))

    def add_to(self, rows: Rows) -> None:
        done = 0
        while done < len(self._turns):
            index = self._turns[done].index
            row = self._new_row(done)
            if len(row) >= rows.max_length:
                rows.cut = True
                # A prompt gets shorter only when a user's message makes the template drop the reasoning before it.
                if self._follows_user(index):
                    return
                later = range(done + 1, len(self._turns))
                done = next((n for n in later if self._follows_user(self._turns[n].index)), len(self._turns))
                continue
            taken = self._fill(row, done, rows.max_length, abridge=True)
            if not taken:
                row = self._new_row(done)
                taken = self._fill(row, done, rows.max_length, abridge=False)
            rows.add(row.tokens, row.mask)
            done += taken

    def _new_row(self, number: int) -> RowBuilder:
        return RowBuilder(self._tokeniser, self._prompt(self._first, self._turns[number].index))

    def _follows_user(self, index: int) -> bool:
        return self._messages[index - 1]["role"] == "user"

    def _fill(self, row: RowBuilder, number: int, max_length: int, abridge: bool) -> int:
        """Adds turns from `number` on, while they fit.

        Returns how many it added, or 0 if abridging gave the wrong text.
        """
        turn = self._turns[number]
        prompt = self._prompt(self._first, turn.index)
        answer = self._write(turn, prompt)
        row.add_answer(answer)
        pieces, taken = [prompt], 1
        for following in self._turns_from(number + 1):
            if len(row) >= max_length:
                break
            start = self._answer_before[turn.index] if abridge and turn.index > _SHORT_HISTORY else self._first
            before, prompt = self._prompt(start, turn.index) + answer, self._prompt(start, following.index)
            between = prompt[len(before) :]
            if not prompt.startswith(before) or not row.add_prompt(between) or len(row) >= max_length:
                break
            pieces += [answer, between]
            turn, answer, taken = following, self._write(following, prompt), taken + 1
            row.add_answer(answer)
        return taken if "".join(pieces) == self._prompt(self._first, turn.index) else 0

    def _turns_from(self, number: int) -> Iterator[Turn]:
        return (self._turns[later] for later in range(number, len(self._turns)))
