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
    """What each run is."""
    results: dict[int, list[Stretch]]
    """For each of its rows, where the wanted states are."""


class Planner:
    """The `kept` tokens, given as each owner's stop, are read in one call, and all other calls go on from them."""

    def __init__(self, corpus: Corpus, prefixes: Prefixes, kept: Mapping[int, int]) -> None:
        self._corpus, self._prefixes = corpus, prefixes
        self._kept: dict[int, Piece] = {}
        self._kept_at: dict[int, int] = {}
        self.first_call = self._call(kept, {})
        self._kept = {piece.owner: piece for piece in self.first_call.pieces}
        self._kept_at = _places(self.first_call.pieces)

    def calls(self, rows: Sequence[int], own_only: bool, packed_tokens: float) -> list[Call]:
        """One if they have at most `packed_tokens` to read. Otherwise rows go together only if they share some.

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
        """How far each owner's tokens must be read, beyond those that are kept."""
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
    """For pieces laid end to end: what to add to a position in its owner."""
    firsts = accumulate((stop - start for _, start, stop in pieces), initial=0)
    return {owner: first - start for (owner, start, _), first in zip(pieces, firsts, strict=False)}
