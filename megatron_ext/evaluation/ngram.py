"""N-gram lookup, the drafter that needs no training: it proposes what followed the same tokens earlier in the text."""

from collections.abc import Sequence
from typing import NamedTuple

SHORTEST, LONGEST = 2, 4
"""vLLM's `prompt_lookup_min` and `prompt_lookup_max`."""


class Round(NamedTuple):
    """The numbers of draft tokens in one round."""

    proposed: int
    accepted: int


class Lookup:
    """An answer, with the place in the text from which each of its tokens would be proposed."""

    def __init__(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        self._tokens, self._first = [*prompt, *answer], len(prompt) + 1
        self._starts: dict[int, int] = {}
        first_end: dict[tuple[int, ...], int] = {}
        for known in range(len(self._tokens)):
            sizes = range(SHORTEST, min(LONGEST, known) + 1)
            ends = [first_end.setdefault(tuple(self._tokens[known - size : known]), known) for size in sizes]
            if known >= self._first:  # The longest ending that has occurred before decides.
                self._starts[known] = next((end for end in reversed(ends) if end < known), known)

    def rounds(self, count: int) -> list[Round]:
        """Returns the rounds with at most `count` draft tokens. A pass with no proposal is a round too."""
        tokens, known, rounds = self._tokens, self._first, []
        while known < len(tokens):
            start = self._starts[known]
            guesses, truth = tokens[start : min(start + count, known)], tokens[known : known + count]
            misses = (place for place, guess in enumerate(guesses) if truth[place : place + 1] != [guess])
            rounds.append(Round(len(guesses), next(misses, len(guesses))))
            known += rounds[-1].accepted + 1
        return rounds


def lookup_rounds(prompt: Sequence[int], answer: Sequence[int], count: int) -> list[int]:
    """Returns how many of `count` draft tokens are accepted in each round."""
    return [one.accepted for one in Lookup(prompt, answer).rounds(count)]
