"""Gives a trained draft another vocabulary."""

import numpy as np
import torch
from torch import Tensor

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.drafting.vocabulary import draft_ids, most_frequent
from megatron_ext.target.embedding_and_head import Head

_HEAD = "lm_head.weight"
_BY_TOKEN = (_HEAD, "markov_head.markov_w2.weight")
_RIDGE = 1e-2


def follow_counts(vocabulary: Tensor, counts: np.ndarray, size: int) -> Tensor:
    """Returns the most frequent tokens. In a tie, a token that the draft already has comes first."""
    scores = 2 * counts
    scores[vocabulary.numpy()] += 1
    return torch.from_numpy(most_frequent(scores, size))


@torch.no_grad()
def weights_for(draft: Drafter, spec: Spec, vocabulary: Tensor, head: Head) -> dict[str, Tensor]:
    """Returns the weights that have a row for each token, rebuilt for the new vocabulary.

    A token that stays keeps its rows. `draft` must be on the host.
    """
    places = draft_ids(draft.vocabulary, spec)[vocabulary]
    is_new, weights = places < 0, draft.state_dict()
    changed = {name: weights[name][places] for name in _BY_TOKEN if name in weights}
    for rows in changed.values():
        rows[is_new] = 0
    if is_new.any():
        known, new = (_rows_of(head, tokens) for tokens in (draft.vocabulary, vocabulary[is_new]))
        changed[_HEAD][is_new] = new + new @ _drift(known, weights[_HEAD])
    return changed


def _rows_of(head: Head, tokens: Tensor) -> Tensor:
    return head.weight[tokens.to(head.weight.device)].float().cpu() * head.scale


def _drift(targets: Tensor, drafts: Tensor) -> Tensor:
    """Fits, by ridge regression, a [hidden, hidden] map of how the draft's rows differ from the target's.

    The map is zero for a frozen head. A head that was trained from random weights reads another space, in which the
    target's own rows mean nothing.
    """
    gram = targets.T @ targets
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, targets.T @ (drafts - targets))
