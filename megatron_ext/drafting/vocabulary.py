"""A pruned draft vocabulary, and the two maps in which the engines read it."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import UserError, require


def most_frequent(counts: np.ndarray, size: int | None) -> np.ndarray:
    """Returns the draft's vocabulary as ascending target ids. Ties go to the lower id, so padding ids come last."""
    return np.sort(np.argsort(-counts, kind="stable")[:size])


def vocabulary_maps(vocabulary: Tensor, spec: Spec) -> dict[str, Tensor]:
    """Returns `d2t` and `t2d`. A full vocabulary gets neither, because vLLM then has nowhere to load them."""
    if spec.vocab_size == spec.target_vocab_size:
        return {}
    members = torch.zeros(spec.target_vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return {"d2t": vocabulary - torch.arange(spec.vocab_size), "t2d": members}


def read_vocabulary(d2t: Tensor | None, spec: Spec, folder: Path) -> Tensor:
    """Returns the target id for each draft id. `d2t` holds the difference between the two."""
    if d2t is None and spec.vocab_size >= spec.target_vocab_size:
        return torch.arange(spec.vocab_size)
    if d2t is None or d2t.shape != (spec.vocab_size,):
        raise UserError(
            f"{folder} has no d2t of {spec.vocab_size} entries, so its draft ids can't be mapped to tokens."
        )
    ids = torch.arange(spec.vocab_size) + d2t.long()
    require(
        ids.min() >= 0 and ids.max() < spec.target_vocab_size and len(ids.unique()) == len(ids),
        f"The d2t of {folder} doesn't map to distinct tokens of the target. It must hold offsets, not ids.",
    )
    return ids


def draft_ids(vocabulary: Tensor, spec: Spec) -> Tensor:
    """Returns the draft id for each target id, or -1 where the draft lacks the token."""
    ids = vocabulary.new_full((spec.target_vocab_size,), -1)
    ids[vocabulary] = torch.arange(len(vocabulary), device=vocabulary.device)
    return ids
