"""Plans, on the host, how the target reads some rows so that it reads no token twice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.corpus.prefixes import Piece, Prefixes
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Movable
from megatron_ext.target.attention import Stretch
from megatron_ext.target.continuing import Runs


@dataclass(frozen=True)
class Call(Movable):
    """One pass of the target."""

    tokens: Tensor
    positions: Tensor
    runs: Runs
    pieces: list[Piece]
    """The piece of a conversation that each run covers."""
    results: dict[int, list[Stretch]]
    """The stretches that hold each row's wanted states."""


class Planner:
    """Plans the target's calls.

    `kept` maps a conversation to the end of its kept prefix. The first call reads those prefixes, and all other calls
    continue from them.
    """

    def __init__(self, corpus: Corpus, prefixes: Prefixes, kept: Mapping[int, int]) -> None:
        self._corpus, self._prefixes = corpus, prefixes
        self._kept: dict[int, Piece] = {}
        self._kept_at: dict[int, int] = {}
        self.first_call = self._call(kept, {})
        self._kept = {piece.owner: piece for piece in self.first_call.pieces}
        self._kept_at = _places(self.first_call.pieces)

    def calls(self, rows: Sequence[int], own_only: bool, packed_tokens: float) -> list[Call]:
        """Plans one call if the rows have at most `packed_tokens` to read, and else groups rows that share a prefix.

        With `own_only`, a row's result is just the tokens that it owns.
        """
        paths = {row: self._prefixes.pieces(row) for row in rows}
        stops = self._stops(list(paths.values()))
        groups: dict[int | None, list[int]] = {}
        if sum(stop - self._first_unread(owner) for owner, stop in stops.items()) <= packed_tokens:
            groups[None] = list(paths)
        else:
            for row, path in paths.items():
                groups.setdefault(next(iter(self._stops([path])), None), []).append(row)
        wanted = {row: path[-1:] if own_only else path for row, path in paths.items()}
        return [
            self._call(self._stops([paths[row] for row in group]), {row: wanted[row] for row in group})
            for group in groups.values()
        ]

    def _stops(self, paths: Sequence[Sequence[Piece]]) -> dict[int, int]:
        """Returns how far each owner's tokens must be read, for the owners whose kept tokens aren't enough."""
        stops: dict[int, int] = {}
        for path in paths:
            for owner, _, stop in path:
                if stop > stops.get(owner, self._first_unread(owner)):
                    stops[owner] = stop
        return stops

    def _first_unread(self, owner: int) -> int:
        return self._kept[owner].stop if owner in self._kept else int(self._prefixes.shared[owner])

    def _call(self, stops: Mapping[int, int], wanted: Mapping[int, Sequence[Piece]]) -> Call:
        pieces = [Piece(owner, self._first_unread(owner), stop) for owner, stop in stops.items()]
        places = _places(pieces)
        results = {row: self._stretches(path, places) for row, path in wanted.items()}
        if not pieces:  # A sharded target needs a call from every rank.
            zero = torch.zeros(1, dtype=torch.long)
            return Call(zero, zero, Runs([1], [[]]), [], results)
        tokens = np.concatenate([self._corpus[owner].tokens[start:stop] for owner, start, stop in pieces])
        positions = torch.cat([torch.arange(start, stop) for _, start, stop in pieces])
        before = [self._stretches(self._prefixes.pieces(owner, start), places) for owner, start, _ in pieces]
        runs = Runs([stop - start for _, start, stop in pieces], before)
        return Call(torch.from_numpy(tokens.astype(np.int64)), positions, runs, pieces, results)

    def _stretches(self, path: Sequence[Piece], places: Mapping[int, int]) -> list[Stretch]:
        stretches = []
        for owner, start, stop in path:
            unread = self._first_unread(owner)
            if start < unread:
                stretches.append(Stretch(True, self._kept_at[owner] + start, self._kept_at[owner] + min(stop, unread)))
            if stop > unread:
                stretches.append(Stretch(False, places[owner] + unread, places[owner] + stop))
        return stretches


def _places(pieces: Sequence[Piece]) -> dict[int, int]:
    """Returns, for each owner, the offset from a position in it to the index among the packed pieces."""
    firsts = accumulate((stop - start for _, start, stop in pieces), initial=0)
    return {owner: first - start for (owner, start, _), first in zip(pieces, firsts, strict=False)}
