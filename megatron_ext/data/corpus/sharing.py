"""Finds the prefixes that a corpus's rows share, by putting the rows in a radix tree whose tokens stay on disk."""

from collections.abc import Callable

import numpy as np

from megatron_ext.data.corpus.prefixes import NO_PARENT, Prefixes
from megatron_ext.data.corpus.stored import Corpus

_BLOCK = 16
"""Tokens are shared in whole blocks, as in an engine's prefix cache. That keeps the tree shallow."""
_SHORTEST = 64
"""Every row begins with a few of the template's tokens, which are not worth a second read from the disk."""
_LEAST_SAVING = 0.02


def find_prefixes(corpus: Corpus, poll: Callable[[], None]) -> Prefixes:
    """Only tokens before a row's first answer are shared, and none of a row with images."""
    prompts = np.array([corpus.mask(row).argmax() for row in range(len(corpus))]) // _BLOCK * _BLOCK
    parents, shared = np.full(len(corpus), NO_PARENT), np.zeros(len(corpus), np.int64)
    branches: dict[int, int] = {}
    # A row must own its answers, so that with the shorter prompt goes first and owns what the two have in common.
    for row in np.argsort(prompts, kind="stable").tolist():
        poll()
        if corpus.images.of_row(row):
            continue
        parent, common = _insert(row, corpus.tokens_from(row, 0), branches, corpus)
        common = min(common, prompts[row])
        if common >= _SHORTEST:
            while shared[parent] >= common:
                parent = parents[parent]
            parents[row], shared[row] = parent, common
    if shared.sum() < _LEAST_SAVING * corpus.lengths.sum():
        return Prefixes.unshared(corpus.lengths)
    return Prefixes.of(corpus.lengths, parents, shared)


def _insert(row: int, tokens: np.ndarray, branches: dict[int, int], corpus: Corpus) -> tuple[int, int]:
    """Returns the earlier row that has the most in common with this one, and how much.

    `branches` gives the first row that left another at some depth with some block, by a hash of those three.
    """
    parent, depth, width = NO_PARENT, 0, _SHORTEST
    while depth + width <= len(tokens):
        other = branches.setdefault(hash((parent, depth, tokens[depth : depth + width].tobytes())), row)
        further = 0 if other == row else _common_length(tokens[depth:], corpus.tokens_from(other, depth))
        if further < width:
            break
        parent, depth, width = other, depth + further // _BLOCK * _BLOCK, _BLOCK
    return parent, depth


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
