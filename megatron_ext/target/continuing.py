"""Runs the target on tokens whose prefix is read only once: in an earlier call, or elsewhere in the same call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.kernels.spans import Context
from megatron_ext.target.attention import Past, Stretch, following
from megatron_ext.target.model import States, Target, median_error, rounding_tolerance


@dataclass(frozen=True)
class Kept:
    """The hidden states, keys and values of prefixes that later calls continue from."""

    states: States
    layers: list[Context]

    @property
    def size(self) -> int:
        """The size in bytes."""
        keys_and_values = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)
        return self.states.aux_hidden_states.nbytes + self.states.final.nbytes + keys_and_values


@dataclass(frozen=True)
class Runs:
    """Runs of consecutive tokens, packed end to end, each with the stretches that make up its prefix."""

    lengths: list[int]
    before: list[list[Stretch]]


def read_runs(target: Target, tokens: Tensor, positions: Tensor, runs: Runs, kept: Kept | None) -> States:
    """Returns the runs' hidden states, [tokens, ...], from one call of the target."""
    return _read(target, tokens, positions, runs.lengths, Past(runs.before, kept.layers if kept else []))


def keep_runs(target: Target, tokens: Tensor, positions: Tensor, runs: Runs) -> Kept:
    layers: list[Context] = []
    return Kept(_read(target, tokens, positions, runs.lengths, Past(runs.before, [], layers)), layers)


def _read(target: Target, tokens: Tensor, positions: Tensor, lengths: Sequence[int], past: Past) -> States:
    with following(past):
        states = target.run(tokens[None], lengths=lengths, position_ids=positions[None])
    return states.at(0)


def reason_not_to_continue(target: Target) -> str | None:
    """Returns why the target can't continue from a prefix, or None. All ranks of a sharded target must call it."""
    config = target.decoder.config
    if not target.can_rewind:
        return "it has recurrent layers"
    if not target.mode.attention:
        return "it runs its own attention"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the call"
    error = _continuing_error(target)
    if error <= rounding_tolerance(target):
        return None
    return f"continuing from a prefix differs from its plain pass by {error:.1e}"


def _continuing_error(target: Target) -> float:
    """Returns the median token's error when a conversation is read as one kept run and two runs out of order."""
    length, first, second = 24, 9, 14
    ids = torch.randint(len(target.embedding), (length,), generator=torch.Generator().manual_seed(0))
    tokens, positions = ids.to(target.device), torch.arange(length, device=target.device)
    kept = keep_runs(target, tokens[:first], positions[:first], Runs([first], [[]]))
    swapped = torch.cat([positions[second:], positions[first:second]])
    opening, middle = Stretch(True, 0, first), Stretch(False, length - second, length - first)
    runs = Runs([length - second, second - first], [[opening, middle], [opening]])
    found = read_runs(target, tokens[swapped], swapped, runs, kept).final
    return median_error(found, target.read(tokens, [length]).final[swapped])
