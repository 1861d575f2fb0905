"""A micro-batch: conversations packed end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.chat.images import Images
from megatron_ext.data.chat.rows import Example
from megatron_ext.target.embedding_and_head import Head
from megatron_ext.target.model import States

STORED_NAMES = ("taps", "final", "top")


class Movable:
    """A dataclass whose tensors move to a device together, those in nested `Movable`s and lists too."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [apply(item) for item in value]
            if isinstance(value, Movable):
                return value.map(change)
            return change(value) if isinstance(value, Tensor) else value

        this: Any = self
        return replace(this, **{field.name: apply(getattr(self, field.name)) for field in fields(this)})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


@dataclass(frozen=True)
class Features(Movable):
    """The target's hidden states and prediction for each token."""

    aux_hidden_states: Tensor
    """[tokens, taps x hidden]: the auxiliary hidden states, joined in layer order."""
    final: Tensor
    """[tokens, hidden]: the last hidden state, after the final norm."""
    top: Tensor
    """[tokens]: the most likely next token, at supervised positions."""

    @classmethod
    def of(cls, states: States, head: Head, supervised: Tensor) -> Self:
        top = torch.zeros(len(states.final), dtype=torch.long, device=states.final.device)
        top[supervised] = head.top_tokens(states.final[supervised])
        return cls(states.aux_hidden_states, states.final, top)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(part.as_stored().values() for part in parts), strict=True)
        return cls(*map(torch.cat, columns))

    @classmethod
    def of_stored(cls, tensors: dict[str, Tensor]) -> Self:
        return cls(*(tensors[name] for name in STORED_NAMES))

    def as_stored(self) -> dict[str, Tensor]:
        """Returns the tensors under the names that a file of features gives them."""
        return dict(zip(STORED_NAMES, (self.aux_hidden_states, self.final, self.top), strict=True))

    @classmethod
    def of_filler(cls, taps: int, hidden_size: int, dtype: torch.dtype) -> Self:
        """Returns zero features for the one filler token of an empty batch."""
        zeros = torch.zeros(1, hidden_size, dtype=dtype)
        return cls(zeros.repeat(1, taps), zeros, torch.zeros(1, dtype=torch.long))


@dataclass(frozen=True, kw_only=True)
class Batch(Movable):
    """Packed conversations. A method adds its own indices in a subclass."""

    tokens: Tensor
    positions: Tensor
    supervised: Tensor
    """Indices of the assistant's tokens."""
    lengths: list[int]
    images: tuple[Images, ...] = ()
    """Each conversation's images, which are still on disk. The tuple is empty if no conversation has any."""
    features: Features | None = None
    """The target's features, or None until a `FeatureSource` has added them."""

    def inside_answers(self) -> Tensor:
        """Returns the indices of the assistant's tokens that are followed by another assistant token."""
        return self.supervised[:-1][self.supervised.diff() == 1]

    @property
    def target_states(self) -> Features:
        assert self.features is not None
        return self.features


def lay_out(examples: Sequence[Example]) -> Batch:
    """Packs the examples into a batch.

    With no examples, the batch is one unsupervised token, because a rank without work must still join the collectives.
    """
    examples = examples or [Example(np.zeros(1, np.int32), np.zeros(1, bool))]
    lengths = [len(example.tokens) for example in examples]
    return Batch(
        tokens=torch.from_numpy(np.concatenate([example.tokens for example in examples]).astype(np.int64)),
        positions=torch.cat([torch.arange(length) for length in lengths]),
        supervised=torch.from_numpy(np.flatnonzero(np.concatenate([example.mask for example in examples]))),
        lengths=lengths,
        images=tuple(example.images for example in examples) if any(example.images for example in examples) else (),
    )
