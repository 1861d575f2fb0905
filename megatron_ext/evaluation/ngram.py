"""N-gram lookup, the drafter that needs no training: it proposes what followed the same tokens earlier in the text."""

from collections.abc import Sequence

SHORTEST, LONGEST = 2, 4
"""vLLM's `prompt_lookup_min` and `prompt_lookup_max`."""


def lookup_rounds(prompt: Sequence[int], answer: Sequence[int], count: int) -> list[int]:
    """Returns how many of `count` draft tokens are accepted in each round. A pass with no proposal is a round too."""
    tokens, rounds = [*prompt, *answer], []
    first_end: dict[tuple[int, ...], int] = {}
    known, indexed = len(prompt) + 1, 0
    while known < len(tokens):
        for end in range(indexed, known):
            for size in range(SHORTEST, min(LONGEST, end) + 1):
                first_end.setdefault(tuple(tokens[end - size : end]), end)
        indexed = known
        endings = (tuple(tokens[max(known - size, 0) : known]) for size in range(LONGEST, SHORTEST - 1, -1))
        start = next((first_end[ending] for ending in endings if ending in first_end), known)
        guesses, truth = tokens[start : min(start + count, known)], tokens[known : known + count]
        misses = (place for place, guess in enumerate(guesses) if truth[place : place + 1] != [guess])
        rounds.append(next(misses, len(guesses)))
        known += rounds[-1] + 1
    return rounds
