"""Measures how far the target's FP8 features are from its exact ones, on a run's own rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from megatron_ext.features.batch import Batch
from megatron_ext.features.live import compute_features
from megatron_ext.target.fp8 import Fp8Copy
from megatron_ext.target.model import Target, median_error

SAMPLE_TOKENS = 65_536
"""The comparison reads at most about this many tokens."""
_ENOUGH_ANSWER_TOKENS = 2048
"""This many tokens give an agreement of 90% a standard error of 0.7%."""


@dataclass(frozen=True)
class Fidelity:
    """The result of one comparison."""

    agreement: float
    """The share of the answers' positions at which both passes have the same top token."""
    error: float
    """The median token's relative error, in the worst of the tapped states and the final one."""

    def __str__(self) -> str:
        return f"{self.agreement:.1%} of the top tokens agree, and the states are {self.error:.1%} apart"


def compare_with_fp8(target: Target, exact_batches: Iterable[Batch]) -> Fidelity:
    fp8, agreed, found, expected = Fp8Copy(target), [], [], []
    for batch in exact_batches:
        with fp8.in_use():
            rounded = compute_features(target, batch)
        exact, places = batch.target_states, batch.supervised[:_ENOUGH_ANSWER_TOKENS]
        agreed.append(rounded.top[places] == exact.top[places])
        found.append(torch.cat([rounded.aux_hidden_states[places], rounded.final[places]], 1))
        expected.append(torch.cat([exact.aux_hidden_states[places], exact.final[places]], 1))
        if sum(map(len, agreed)) >= _ENOUGH_ANSWER_TOKENS:
            break
    width = target.embedding.shape[1]
    pairs = zip(torch.cat(found).split(width, 1), torch.cat(expected).split(width, 1), strict=True)
    errors = torch.tensor([median_error(*pair) for pair in pairs]).nan_to_num(torch.inf)
    return Fidelity(float(torch.cat(agreed).float().mean()), float(errors.max()))
