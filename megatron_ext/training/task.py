"""The interface between the training loop and a drafting method."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from megatron_ext.data.corpus.order import GlobalBatch


class LossSums(NamedTuple):
    """A model's result for one micro-batch. Every field can be summed over micro-batches and ranks."""

    loss: Tensor
    """This micro-batch's share of the step's loss."""
    ratios: dict[str, Tensor]
    """Further metrics, each [2, n]: numerators and denominators."""
    flops: float


class Task(Protocol):
    """Builds a model's batches."""

    def cost(self, conversation: int) -> float:
        """Returns the cost of training on a conversation, in any unit. It is used to balance the ranks."""

    def load(self, global_batch: GlobalBatch, packs: Sequence[Sequence[int]]) -> Iterator[Any]:
        """Yields a batch on the host for each pack, even an empty one. It runs ahead of the step, in another thread."""

    def to_device(self, batch: Any) -> Any: ...

    def run_target(self, batch: Any) -> tuple[Any, float]:
        """Adds the target's outputs to the batch, unless it has them. Also returns the FLOPs that this took."""
