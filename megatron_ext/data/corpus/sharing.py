"""Finds the prefixes that a corpus's rows share, by putting the rows in a radix tree whose tokens stay on disk."""

from collections.abc import Callable

import numpy as np

from megatron_ext.data.corpus.prefixes import NO_PARENT, Prefixes
from megatron_ext.data.corpus.stored import Corpus

_BLOCK = 16
"""Tokens are shared in whole blocks, as in an engine's prefix cache. That keeps the tree shallow."""
_SHORTEST = 64
"""The shortest prefix that is shared.

Every row begins with a few template tokens, which are not worth a second read from the disk.
"""
_LEAST_SAVING = 0.02


def find_prefixes(corpus: Corpus, poll: Callable[[], None]) -> Prefixes:
    """Finds the rows' shared prefixes.

    Only tokens before a row's first answer are shared, and a row with images shares none.
    """
    prompts = np.array([corpus.mask(row).argmax() for row in range(len(corpus))]) // _BLOCK * _BLOCK
    parents, shared = np.full(len(corpus), NO_PARENT), np.zeros(len(corpus), np.int64)
    branches: dict[int, int] = {}
    # A row must own its answers, so the row with the shorter prompt goes first and owns the common prefix.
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
    """Adds a row to the tree. Returns the earlier row with the longest common prefix, and that prefix's length.

    `branches` maps a hash of (parent row, depth, next block of tokens) to the first row that branched off there.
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
