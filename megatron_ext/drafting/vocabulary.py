"""A pruned draft vocabulary, and the two maps in which the engines read it."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import UserError, require


def most_frequent(counts: np.ndarray, size: int | None) -> np.ndarray:
    """The draft's vocabulary, as rising target ids. Ties go to the lower id, so a padded tail comes last."""
    return np.sort(np.argsort(-counts, kind="stable")[:size])


def vocabulary_maps(vocabulary: Tensor, spec: Spec) -> dict[str, Tensor]:
    """`d2t` and `t2d`. For a whole vocabulary vLLM has nowhere to load them, so there are none."""
    if spec.vocab_size == spec.target_vocab_size:
        return {}
    members = torch.zeros(spec.target_vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return {"d2t": vocabulary - torch.arange(spec.vocab_size), "t2d": members}


def read_vocabulary(d2t: Tensor | None, spec: Spec, folder: Path) -> Tensor:
    """The target's id for each of the draft's. `d2t` holds the differences."""
    if d2t is None and spec.vocab_size >= spec.target_vocab_size:
        return torch.arange(spec.vocab_size)
    if d2t is None or d2t.shape != (spec.vocab_size,):
        raise UserError(f"{folder} has no d2t of {spec.vocab_size} entries, so its guesses can't be mapped to tokens.")
    ids = torch.arange(spec.vocab_size) + d2t.long()
    require(
        ids.min() >= 0 and ids.max() < spec.target_vocab_size and len(ids.unique()) == len(ids),
        f"The d2t of {folder} doesn't map to distinct tokens of the target. It must hold offsets, not ids.",
    )
    return ids


def draft_ids(vocabulary: Tensor, spec: Spec) -> Tensor:
    """The draft's id for each of the target's, or -1."""
    ids = vocabulary.new_full((spec.target_vocab_size,), -1)
    ids[vocabulary] = torch.arange(len(vocabulary), device=vocabulary.device)
    return ids
