"""Online training's features: the target reads each batch just before the draft does."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.corpus.prefixes import Prefixes
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.batch import Batch, Features
from megatron_ext.features.reading import Call, Planner
from megatron_ext.files import gigabytes
from megatron_ext.target.attention import views
from megatron_ext.target.continuing import Kept, keep_runs, read_runs, reason_not_to_continue
from megatron_ext.target.fp8 import Fp8Copy
from megatron_ext.target.model import States, Target

logger = logging.getLogger(__name__)

type Precision = Callable[[], AbstractContextManager[None]]
"""A function that opens a block in which the target runs exactly, or in FP8."""


def compute_features(target: Target, batch: Batch) -> Features:
    return Features.of(target.read(batch.tokens, batch.lengths, batch.images), target.head, batch.supervised)


@dataclass(frozen=True)
class LiveFeatures:
    """The `FeatureSource` that runs the target in this process."""

    target: Target
    precision: Precision = nullcontext

    def cost(self, length: int, supervised: int) -> float:
        return self.target.size.flops([length], supervised)

    def fetch(self, conversations: Sequence[int]) -> Features | None:
        return None

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        flops = self.target.size.flops(batch.lengths, len(batch.supervised))
        with self.precision():
            return replace(batch, features=compute_features(self.target, batch)), flops


@dataclass(frozen=True)
class _Planned(Features):
    """A placeholder for features, which holds the planned calls that will compute them."""

    rows: list[int]
    calls: list[Call]


@dataclass(frozen=True, kw_only=True)
class SharingFeatures(LiveFeatures):
    """Live features that compute shared prefixes only once.

    The most common prefixes are computed at the start and kept. Any other is computed once for each micro-batch. The
    corpus alone decides what is kept, so no result depends on what a rank has read before.
    """

    corpus: Corpus
    planner: Planner
    kept: Kept | None

    def can_share(self, conversations: Sequence[int]) -> bool:
        return not any(map(self.corpus.images.of_row, conversations))

    def fetch(self, conversations: Sequence[int]) -> Features | None:
        if not (conversations and self.can_share(conversations)):
            return None
        calls, nothing = self.planner.calls(conversations, False, self.target.mode.packed_tokens), torch.zeros(1)
        return _Planned(nothing, nothing, nothing, list(conversations), calls)

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        if not isinstance(planned := batch.features, _Planned):
            return super().finish(batch)
        features = Features.of(self._read(planned.rows, planned.calls), self.target.head, batch.supervised)
        pieces, size = [piece for call in planned.calls for piece in call.pieces], self.target.size
        spared = size.flops([piece.start for piece in pieces], 0)
        flops = size.flops([piece.stop for piece in pieces], len(batch.supervised)) - spared
        return replace(batch, features=features), flops

    def owned(self, conversations: Sequence[int]) -> Features:
        """Returns the features of only the tokens that these rows own, packed end to end."""
        device, shared = self.target.device, self.corpus.prefixes.shared
        calls = self.planner.calls(conversations, True, self.target.mode.packed_tokens)
        states = self._read(conversations, [call.to(device) for call in calls])
        mask = np.concatenate([self.corpus.mask(index)[shared[index] :] for index in conversations])
        return Features.of(states, self.target.head, torch.from_numpy(np.flatnonzero(mask)).to(device))

    def _read(self, rows: Sequence[int], calls: Sequence[Call]) -> States:
        aux_hidden_states: dict[int, list[Tensor]] = {}
        final: dict[int, list[Tensor]] = {}
        for call in calls:
            with self.precision():
                new = read_runs(self.target, call.tokens, call.positions, call.runs, self.kept)
            kept = self.kept.states if self.kept else new
            for row, stretches in call.results.items():
                aux_hidden_states[row] = views(stretches, kept.aux_hidden_states, new.aux_hidden_states)
                final[row] = views(stretches, kept.final, new.final)
        return States(
            *(torch.cat([part for row in rows for part in parts[row]]) for parts in (aux_hidden_states, final))
        )


def live_features(
    target: Target, corpus: Corpus, prefixes: Prefixes, kept_tokens: int, fp8: bool = False
) -> LiveFeatures:
    """Builds the live source, sharing prefixes if the target can. All ranks of a sharded target must call it."""
    precision: Precision = Fp8Copy(target).in_use if fp8 else nullcontext
    if not prefixes.shared.any():
        return LiveFeatures(target, precision)
    if reason := reason_not_to_continue(target):
        logger.info("The target reads a shared prefix again for each row, since %s.", reason)
        return LiveFeatures(target, precision)
    planner = Planner(corpus, prefixes, prefixes.most_used(kept_tokens))
    call, kept = planner.first_call.to(target.device), None
    if call.pieces:
        with precision():
            kept = keep_runs(target, call.tokens, call.positions, call.runs)
        logger.info(
            "The target has read %d tokens that many rows share, and keeps them in %s (features.kept_tokens).",
            len(call.tokens),
            gigabytes(kept.size),
        )
    return SharingFeatures(target, precision, corpus=corpus, planner=planner, kept=kept)
