"""Initialises DSpark's Markov head, or DFlash 2's codebooks, as a low-rank fit to the corpus's bigrams."""

from collections.abc import Iterable

import numpy as np
import torch

from megatron_ext.block.model import BlockDraft
from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.vocabulary import draft_ids

SAMPLE_TOKENS = 4_000_000
_DISCOUNT, _PRIOR = 0.5, 10.0
"""The discount is taken off each count and the prior is added to each total, so a pair seen once counts for little."""
_TRUST = 0.7
"""The fit is scaled down by this factor, because the slots' own logits carry some of the same information."""


@torch.no_grad()
def fit_bigrams(draft: BlockDraft, examples: Iterable[Example]) -> None:
    """Fits the bias of each token pair to the log of how much the first token raises the second's probability."""
    factors = draft.bigram_factors()
    assert factors is not None
    pairs = [np.stack([row.tokens[:-1], row.tokens[1:]])[:, row.mask[1:]] for row in examples]
    first, second = torch.from_numpy(np.concatenate(pairs, axis=1)).long()
    second = draft_ids(draft.vocabulary.cpu(), draft.spec)[second]
    first, second = first[second >= 0], second[second >= 0]
    if not len(first):
        return
    (tokens, first, totals), (rows, second, uses) = (
        ids.unique(return_inverse=True, return_counts=True) for ids in (first, second)
    )
    seen, counts = (first * len(rows) + second).unique(return_counts=True)
    i, j = seen // len(rows), seen % len(rows)
    likelier = (counts - _DISCOUNT) / (totals[i] + _PRIOR) / (uses[j] / len(first))

    # Frequent tokens matter most, so their rows and columns weigh more in the fit.
    row_weights, column_weights = totals**0.25, uses**0.25
    weighted = torch.log1p(3 * likelier) * row_weights[i] * column_weights[j]
    w1, w2 = factors
    rank = min(w1.shape[1], len(tokens), len(rows))
    with torch.sparse.check_sparse_tensor_invariants():  # torch 2.11 warns unless it is told whether to check.
        left, sizes, right = torch.svd_lowrank(torch.sparse_coo_tensor(torch.stack([i, j]), weighted), q=rank)
    shares = (_TRUST * sizes).sqrt()
    w1[tokens, :rank] += (left * shares / row_weights[:, None]).to(w1)
    w2[rows, :rank] += (right * shares / column_weights[:, None]).to(w2)
