"""Merges the logged calls of one conversation, each of which repeats the earlier turns, into one row.

If a row's tokens are a prefix of another row, its answers move to that row and it is dropped. Only tokens are compared,
so the calls may come in any order and from any file. The memory used is a few numbers for each row.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from megatron_ext.data.chat.images import keyed
from megatron_ext.data.chat.rows import Example, Rows
from megatron_ext.data.config import Source
from megatron_ext.data.corpus.files import CALLS_FILE
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.messages import Conversation, is_answer
from megatron_ext.data.reading.records import Record

_NONE = -1
_WHOLE_RECORD, _SOME_TURNS = 0, 1
"""The values of `call_number` for a row that is not a logged call."""
_SLOTS_FOR_A_ROW = 32
"""The size, for each row, of the hash filter that rules out most positions as the end of another row."""

type _Span = tuple[int, int]


def weight_groups(sources: Sequence[Source]) -> list[int]:
    """Returns, for each source, the index of the first source with the same weight.

    Rows merge only within such a group, so that merging doesn't change what an epoch holds.
    """
    weights = [source.weight for source in sources]
    return [weights.index(weight) for weight in weights]


def call_number(record: Record, conversation: Conversation, rows: Rows) -> int:
    """Returns a number that identifies a logged call.

    A call that was logged twice gets the same number. Two separate calls differ in some field, such as an id or a time.
    """
    if conversation.logged:
        text = json.dumps(record.value, default=str)
        return max(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]), _SOME_TURNS + 1)
    has_lost_turns = rows.cut and sum(map(is_answer, conversation.messages)) > 1
    return _SOME_TURNS if len(rows.examples) > 1 or has_lost_turns else _WHOLE_RECORD


class Merger:
    """Finds the rows of an unfinished corpus that continue each other."""

    def __init__(self, corpus: Corpus, groups: Sequence[int], poll: Callable[[], None]) -> None:
        """Links each row to its longest prefix. `groups` are the sources' `weight_groups`."""
        self._corpus, self._poll = corpus, poll
        is_held_out = corpus.sources < 0
        sources = np.where(is_held_out, ~corpus.sources, corpus.sources)
        pools = 2 * np.array(groups)[sources] + is_held_out
        parents = _longest_prefixes(corpus, pools, poll)
        calls = np.fromfile(corpus.folder / CALLS_FILE, "<u8")
        self._parents = np.where(_true_repeats(parents, corpus.lengths, calls), _NONE, parents)
        """Each row's parent, which is the longest other row that is a prefix of it."""
        self._heirs = np.full(len(corpus), _NONE)
        """Each row's heir, which is its longest child. The heir takes over the row's answers."""
        children = np.flatnonzero(self._parents != _NONE)
        longest_first = children[np.argsort(-corpus.lengths[children], kind="stable")]
        continued, places = np.unique(self._parents[longest_first], return_index=True)
        self._heirs[continued] = longest_first[places]

    @property
    def changes_anything(self) -> bool:
        return bool((self._parents != _NONE).any())

    def rows(self) -> Iterator[tuple[int, Example]]:
        """Yields the merged rows, each with the index of the longest call in it."""
        for last in np.flatnonzero(self._heirs == _NONE).tolist():
            self._poll()
            yield from self._merged(last)

    def _merged(self, last: int) -> Iterator[tuple[int, Example]]:
        """Yields the merged row for the chain of calls that ends in `last`.

        It yields nothing if the chain has no new answer, and an extra row for an answer that was cut off at a place
        where a longer one continues.
        """
        chain = [last]
        while (parent := self._parents[chain[-1]]) != _NONE and self._heirs[parent] == chain[-1]:
            chain.append(parent)
        taken: set[_Span] = set()
        while parent != _NONE:  # The chain is a branch, and the turns before the fork belong to another row.
            taken |= _answers(self._corpus.mask(parent))
            parent = self._parents[parent]
        masks: dict[int, np.ndarray] = {}
        for row in chain:
            answers = _answers(self._corpus.mask(row)) - taken
            if not answers:
                continue
            taken |= answers
            host = next((longer for longer, mask in masks.items() if _have_room(answers, mask)), row)
            mask = masks.setdefault(host, np.zeros(self._corpus.lengths[host], bool))
            for start, stop in answers:
                mask[start:stop] = True
        for row, mask in masks.items():
            yield row, replace(self._corpus[row], mask=mask)


def _answers(mask: np.ndarray) -> set[_Span]:
    padded = np.concatenate([[False], mask, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return set(zip(edges[::2], edges[1::2], strict=True))


def _have_room(answers: set[_Span], mask: np.ndarray) -> bool:
    """Returns whether no answer overlaps or touches a span in `mask`.

    Two answers that touched would be trained on as one.
    """
    return not any(mask[max(start - 1, 0) : stop + 1].any() for start, stop in answers)


def _true_repeats(parents: np.ndarray, lengths: np.ndarray, calls: np.ndarray) -> np.ndarray:
    """Marks the rows that equal an earlier row and are still kept, so that a common request keeps its weight.

    Those are separate logged calls with the same tokens, and a dataset's rows that aren't turns of a dialogue.
    """
    rows, has_parent, is_call = np.arange(len(parents)), parents != _NONE, calls > _SOME_TURNS
    is_equal = has_parent & (lengths[parents] == lengths)
    originals = np.where(is_equal, parents, rows)
    is_new_record = _is_first(np.stack([originals.astype(np.uint64), calls], 1))
    is_further_call = is_new_record & ~_is_first(np.stack([originals, is_call], 1))
    is_a_turn = has_parent | (calls != _WHOLE_RECORD)
    is_a_turn[parents[has_parent & ~is_equal]] = True
    return is_equal & np.where(is_call, is_further_call, ~is_a_turn[originals] & (calls == _WHOLE_RECORD))


def _is_first(rows: np.ndarray) -> np.ndarray:
    is_first = np.zeros(len(rows), bool)
    is_first[np.unique(rows, axis=0, return_index=True)[1]] = True
    return is_first


def _key(corpus: Corpus, row: int) -> np.ndarray:
    """Returns the row's `Example.key` without building its mask, which would take longer than reading its tokens."""
    return keyed(corpus.tokens_from(row, 0), corpus.images.of_row(row))


def _longest_prefixes(corpus: Corpus, pools: np.ndarray, poll: Callable[[], None]) -> np.ndarray:
    """Returns, for each row, the longest other row in its pool that is a prefix of it.

    Among equal rows, the first represents them all.
    """
    random = np.random.default_rng(0)
    factors = random.integers(2**64, size=corpus.lengths.max(), dtype=np.uint64)
    salts = random.integers(2**64, size=pools.max() + 1, dtype=np.uint64)

    def running_hashes(row: int, key: np.ndarray) -> np.ndarray:
        terms = (key.astype(np.int64) + 2**32).view(np.uint64) * factors[: len(key)]
        return terms.cumsum() + salts[pools[row]]

    whole = np.zeros(len(corpus), np.uint64)
    for row in range(len(corpus)):
        poll()
        whole[row] = running_hashes(row, _key(corpus, row))[-1]
    hashes, firsts = np.unique(whole, return_index=True)
    bits = (_SLOTS_FOR_A_ROW * len(corpus)).bit_length()
    may_be_an_end = np.zeros(1 << bits, bool)
    may_be_an_end[hashes >> 64 - bits] = True

    parents = np.full(len(corpus), _NONE)
    for row in range(len(corpus)):
        poll()
        key = _key(corpus, row)
        running = running_hashes(row, key)
        likely = running[may_be_an_end[running >> 64 - bits]]
        places = hashes.searchsorted(likely).clip(max=len(hashes) - 1)
        for other in firsts[places[hashes[places] == likely]][::-1].tolist():
            if other != row and np.array_equal(_key(corpus, other), key[: corpus.lengths[other]]):
                parents[row] = other
                break
    return parents
