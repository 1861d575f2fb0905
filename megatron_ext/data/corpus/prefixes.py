"""Which rows begin with the same tokens, such as a system prompt. Each such token belongs to just one of them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PREFIXES_FILE = "prefixes.bin"
PREFIX_ENTRY = np.dtype([("parent", "<i4"), ("shared", "<i4"), ("users", "<i4"), ("place", "<i4")])
"""A row's first `shared` tokens are its `parent`'s too. `users` counts it and its descendants, which follow it in the
order of `place`."""
NO_PARENT = -1
_LEAST_USERS, _LEAST_USED = 3, 0.01
"""A token is common if that many rows have it, and that fraction of all."""


class Piece(NamedTuple):
    """Some of the tokens that a row owns, by their positions in it."""

    owner: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Prefixes:
    """A forest of a corpus's rows. A row owns its tokens from `shared` on, and its answers are all among those."""

    lengths: np.ndarray
    entries: np.ndarray

    @classmethod
    def unshared(cls, lengths: np.ndarray) -> Self:
        entries = np.zeros(len(lengths), PREFIX_ENTRY)
        entries["parent"], entries["users"], entries["place"] = NO_PARENT, 1, np.arange(len(lengths))
        return cls(lengths, entries)

    @classmethod
    def of(cls, lengths: np.ndarray, parents: np.ndarray, shared: np.ndarray) -> Self:
        """A row must share more tokens than its parent does."""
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
        """All rows, with those that share tokens side by side. With nothing shared, this is the corpus's order."""
        return np.argsort(self.entries["place"])

    def pieces(self, row: int, stop: int | None = None) -> list[Piece]:
        """Whose the row's tokens are, in order, up to `stop`."""
        pieces, end = [], int(self.lengths[row]) if stop is None else stop
        while end:
            start = int(self.shared[row])
            if start < end:
                pieces.append(Piece(row, start, end))
            row, end = int(self.entries["parent"][row]), min(start, end)
        return pieces[::-1]

    def most_used(self, tokens: int) -> dict[int, int]:
        """At most that many common tokens, those that the most rows have: for each owner, where they stop."""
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
        for _, stop, owner in sorted(
            stretches
        ):  # What comes before a token has at least its users, so is chosen first.
            start = chosen.get(owner, int(self.shared[owner]))
            if taken := min(stop - start, tokens):
                chosen[owner], tokens = start + taken, tokens - taken
        return chosen

    def common(self) -> tuple[int, np.ndarray]:
        """How many tokens are common, and about how many of those each row borrows."""
        stops = self.most_used(int(self.lengths.sum()))
        tokens = sum(stop - int(self.shared[owner]) for owner, stop in stops.items())
        return tokens, np.minimum(self.shared, max(stops.values(), default=0))
