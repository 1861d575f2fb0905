"""The recurrent and convolution states of a hybrid model, in fixed slots."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

_STATE_TABLES = ("conv_states", "recurrent_states")


class RecurrentCache(DynamicCache):
    """transformers' cache without its keys and values, which are in our pages."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def states(self) -> list[Tensor]:
        """Returns every layer's states, each [rows, ...]. The model updates them in place."""
        tables = [getattr(layer, name, {}) for layer in self.layers for name in _STATE_TABLES]
        return [state for table in tables for state in table.values() if state is not None]

    def with_states(self, states: list[Tensor]) -> "RecurrentCache":
        """Returns a cache like this one, that holds these tensors in the order of `states()`."""
        cache, given = copy.copy(self), iter(states)
        cache.layers = [copy.copy(layer) for layer in self.layers]
        for layer in cache.layers:
            for name in _STATE_TABLES:
                if table := getattr(layer, name, None):
                    setattr(layer, name, {key: None if old is None else next(given) for key, old in table.items()})
        return cache


class RecurrentSlots:
    """Row i of every state belongs to the stream in slot i."""

    def __init__(self, prefilled: RecurrentCache, slots: int) -> None:
        """`prefilled` is any cache that the model has filled. It shows which states the model has."""
        self._states = [state.new_zeros(slots, *state.shape[1:]) for state in prefilled.states()]
        self._cache = prefilled.with_states(self._states)

    @property
    def bytes_per_slot(self) -> int:
        return sum(state[0].nbytes for state in self._states)

    def place(self, slot: int, states: list[Tensor]) -> list[Tensor]:
        """Copies one stream's states into a slot, and returns them as they are there."""
        placed = [state[slot] for state in self._states]
        torch._foreach_copy_(placed, states)
        return placed

    def first(self, rows: int) -> RecurrentCache:
        """Returns a cache for a step on the first slots."""
        return self._cache.with_states([state[:rows] for state in self._states])
