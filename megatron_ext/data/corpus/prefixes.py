"""Describes the prefixes, such as a system prompt, that rows share. Exactly one row owns each shared token."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PREFIXES_FILE = "prefixes.bin"
PREFIX_ENTRY = np.dtype([("parent", "<i4"), ("shared", "<i4"), ("users", "<i4"), ("place", "<i4")])
"""One row's entry in prefixes.bin.

The row's first `shared` tokens are the same as its `parent`'s. `users` counts the row and its descendants, which follow
it when the rows are sorted by `place`.
"""
NO_PARENT = -1
_LEAST_USERS, _LEAST_USED = 3, 0.01
"""A token counts as common if at least this many rows, and this fraction of all rows, share it."""


class Piece(NamedTuple):
    """A range of the tokens that one row owns, given as positions in that row."""

    owner: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Prefixes:
    """A forest of a corpus's rows. A row owns its tokens from `shared` on, which include all of its answers."""

    lengths: np.ndarray
    entries: np.ndarray

    @classmethod
    def unshared(cls, lengths: np.ndarray) -> Self:
        entries = np.zeros(len(lengths), PREFIX_ENTRY)
        entries["parent"], entries["users"], entries["place"] = NO_PARENT, 1, np.arange(len(lengths))
        return cls(lengths, entries)

    @classmethod
    def of(cls, lengths: np.ndarray, parents: np.ndarray, shared: np.ndarray) -> Self:
        """Builds the forest from each row's parent and shared length.

        A row must share more tokens than its parent does.
        """
        users, after_parent = np.ones(len(lengths), np.int64), np.zeros(len(lengths), np.int64)
        children = np.flatnonzero(parents != NO_PARENT)
        from_the_leaves = children[np.argsort(-shared[children], kind="stable")].tolist()
        for row in from_the_leaves:
            after_parent[row] = users[parents[row]]
            users[parents[row]] += users[row]
        of_roots = np.where(parents == NO_PARENT, users, 0)
        places = of_roots.cumsum() - of_roots
        for row in reversed(from_the_leaves):
            places[row] = places[parents[row]] + after_parent[row]
        entries = np.zeros(len(lengths), PREFIX_ENTRY)
        entries["parent"], entries["shared"], entries["users"], entries["place"] = parents, shared, users, places
        return cls(lengths, entries)

    @property
    def shared(self) -> np.ndarray:
        return self.entries["shared"]

    def order(self) -> np.ndarray:
        """Returns all rows, with those that share tokens next to each other.

        If nothing is shared, this is the corpus's order.
        """
        return np.argsort(self.entries["place"])

    def pieces(self, row: int, stop: int | None = None) -> list[Piece]:
        """Splits the row's tokens, up to `stop`, into pieces by their owner, and returns the pieces in order."""
        pieces, end = [], int(self.lengths[row]) if stop is None else stop
        while end:
            start = int(self.shared[row])
            if start < end:
                pieces.append(Piece(row, start, end))
            row, end = int(self.entries["parent"][row]), min(start, end)
        return pieces[::-1]

    def most_used(self, tokens: int) -> dict[int, int]:
        """Chooses at most `tokens` common tokens, preferring those that the most rows share.

        Returns, for each owning row, the position at which its chosen tokens end.
        """
        least_users = max(_LEAST_USERS, math.ceil(_LEAST_USED * len(self.entries)))
        entries, stretches = self.entries, []
        by_parent = np.lexsort((entries["shared"], entries["parent"]))
        parents = entries["parent"][by_parent]
        for owner in np.flatnonzero(entries["users"] >= least_users).tolist():
            children = entries[by_parent[slice(*parents.searchsorted([owner, owner + 1]))]]
            users = 1 + children["users"][::-1].cumsum()[::-1]
            stops, firsts = np.unique(children["shared"], return_index=True)
            for stop, count in zip(stops.tolist(), users[firsts].tolist(), strict=True):
                if count >= least_users:
                    stretches.append((-count, stop, owner))
        chosen: dict[int, int] = {}
        # A token has at least as many users as any token after it, so it is chosen first.
        for _, stop, owner in sorted(stretches):
            start = chosen.get(owner, int(self.shared[owner]))
            if taken := min(stop - start, tokens):
                chosen[owner], tokens = start + taken, tokens - taken
        return chosen

    def common(self) -> tuple[int, np.ndarray]:
        """Returns the number of common tokens, and an estimate of how many of them each row shares from another."""
        stops = self.most_used(int(self.lengths.sum()))
        tokens = sum(stop - int(self.shared[owner]) for owner, stop in stops.items())
        return tokens, np.minimum(self.shared, max(stops.values(), default=0))
