"""Decides which conversations are held out, so that all the calls of one conversation land on the same side.

A logged call doesn't identify its conversation, but it repeats the earlier turns. So a conversation is identified by
its shortest prefix that few others have, which is usually the first user message. If many conversations share an
opening, such as few-shot examples or an agent's fixed instruction, the prefix extends to the first message after it.
"""

import hashlib
import heapq
import itertools
import json
import random
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from megatron_ext.data.reading.image_files import facts_of
from megatron_ext.data.reading.messages import Conversation, Message, image_parts, text_of
from megatron_ext.files import digest

MOST_ALIKE = 8
"""Up to this many conversations with the same opening count as one. An edited or retried chat has such branches."""
_MOST_SURVEYED = 200_000
"""The most calls that `Split.survey` examines.

Beyond that it takes a random sample, which still has every opening that is a noticeable part of the traffic.
"""
_BLOCK_OF_TEXT = 256
"""A plain text is compared in blocks of this many characters or tokens."""
_BEFORE_A_LINE_OR_TAG = re.compile(r"(?=[\n<\[])")
_INSTRUCTING = ("system", "developer")

type Beginnings = Sequence[int]
"""A call's hashes: one for each prefix of its prompt, one for the prompt with its answer, and one for its request.

Only the last covers the system prompt, which may hold the time, and so may differ between a conversation's calls.
"""


def beginnings_of(conversation: Conversation) -> Beginnings:
    """Returns the conversation's hashes. One without a user message has none, since it has no prompt to evaluate."""
    prompt, answer = _prompt_and_answer(conversation)
    if not prompt:
        return array("Q")
    first, *later = prompt
    hashes = array("Q", itertools.accumulate(later, _extended, initial=int(digest(first), 16)))
    instructions = [_said(message) for message in conversation.messages if message["role"] in _INSTRUCTING]
    hashes.extend([_extended(hashes[-1], answer), _extended(hashes[-1], ["request", instructions])])
    return hashes


@dataclass
class Split:
    """Holds out the `share` of conversations whose keys are lowest."""

    share: float
    common: set[int] = field(default_factory=set)
    """The hashes of the openings that more than `MOST_ALIKE` conversations have."""
    frequent: set[int] = field(default_factory=set)
    """The keys of requests that are repeated so often that one of them would dominate the held-out set."""

    def survey(self, calls: Iterable[Beginnings]) -> None:
        """Fills `common` and `frequent` from the traffic. The order of the calls doesn't matter."""
        generator = random.Random(0)
        calls = heapq.nsmallest(_MOST_SURVEYED, filter(None, calls), key=lambda _: generator.random())
        pending = [(0, calls)]
        while pending:
            depth, alike = pending.pop()
            groups = defaultdict(list)
            for call in alike:
                if depth < len(call) - 1:
                    groups[call[depth]].append(call)
            for opening, group in groups.items():
                if opening in self.common or _branches_widely(group, depth):
                    self.common.add(opening)
                    pending.append((depth + 1, group))
        repeats = Counter((self.key(call), call[-1]) for call in calls)
        most_repeats = max(MOST_ALIKE, self.share * len(calls) / 2)
        self.frequent |= {key for (key, _), count in repeats.items() if count > most_repeats}

    def depth(self, call: Beginnings) -> int:
        """Returns how many of the call's prefixes are common openings."""
        return sum(1 for _ in itertools.takewhile(self.common.__contains__, call[:-1]))

    def key(self, call: Beginnings) -> int:
        """Returns the hash that identifies the call's conversation."""
        return call[self.depth(call)] if call else 0

    def opens_alike(self, call: Beginnings) -> bool:
        """Returns whether other conversations affect which side of the split this call is on."""
        return call[0] in self.common or call[0] in self.frequent

    def holds_out(self, call: Beginnings) -> bool:
        key = self.key(call)
        return bool(call) and key / 2**64 < self.share and key not in self.frequent


def dialogue_places(conversation: Conversation) -> list[int]:
    """Returns the indices of the messages that `beginnings_of` hashes.

    They start at the first user message, and leave out system messages.
    """
    messages = conversation.messages
    places = itertools.dropwhile(lambda place: messages[place]["role"] != "user", range(len(messages)))
    return [place for place in places if messages[place]["role"] not in _INSTRUCTING]


def _branches_widely(calls: Sequence[Beginnings], depth: int) -> bool:
    """Returns whether more than `MOST_ALIKE` of these calls, which agree up to `depth`, diverge at the same place.

    One conversation whose history is rewritten from call to call also branches, but at a different place each time.
    Several answers to one request don't count as branches, so that they stay on one side.
    """
    if len(calls) <= MOST_ALIKE:
        return False
    seen: set[int] = set()
    continued: set[tuple[int, bool]] = set()
    branches: Counter[tuple[int, bool]] = Counter()
    for call in calls:
        last = len(call) - 3
        steps = ((place, call[place + 1], False) for place in range(depth, last))
        for place, following, is_request in itertools.chain(steps, [(last, call[-1], True)]):
            if following in seen:
                continue
            seen.add(following)
            branches[place, is_request] += (call[place], is_request) in continued
            continued.add((call[place], is_request))
            if branches[place, is_request] >= MOST_ALIKE:
                return True
    return False


def _prompt_and_answer(conversation: Conversation) -> tuple[list[object], object]:
    """Returns the pieces of the last prompt, and the answer to it."""
    if not conversation.messages:
        text = conversation.token_ids or conversation.text or ""
        return [text[start : start + _BLOCK_OF_TEXT] for start in range(0, len(text), _BLOCK_OF_TEXT)], None
    turns = [conversation.messages[place] for place in dialogue_places(conversation)]
    asked = max((place + 1 for place, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)
    prompt, answer = list(map(_said, turns[:asked])), _said(turns[asked]) if turns[asked:] else None
    if not conversation.templated and len(prompt) == 1 and isinstance(prompt[0], str):
        # The one message is a rendered chat, which holds the earlier turns.
        prompt = [piece.strip() for piece in _BEFORE_A_LINE_OR_TAG.split(prompt[0]) if piece.strip()] or [""]
    return prompt, answer


def _said(message: Message) -> object:
    """Returns the part of a message that is the same in a response and in a later request's history.

    The history may lack the reasoning, so that is left out.
    """
    text = text_of(message["content"] or "")
    if message["role"] == "assistant":
        text = text.rpartition("</think>")[2]
    images = [facts_of(part["image_url"]["url"]).digest for part in image_parts([message])]
    tool_calls = [call["function"] for call in message.get("tool_calls", [])]
    return [text.strip(), *images, *tool_calls] if images or tool_calls else text.strip()


def _extended(beginning: int, piece: object) -> int:
    text = json.dumps([beginning, piece], sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
