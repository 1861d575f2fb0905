"""What the loop needs from a training method."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from megatron_ext.data.corpus.order import GlobalBatch


class LossSums(NamedTuple):
    """A model's result for one micro-batch. All of it adds up over micro-batches and ranks."""

    loss: Tensor
    """This micro-batch's share of the step's loss."""
    ratios: dict[str, Tensor]
    """Further metrics, each [2, n]: numerators and denominators."""
    flops: float


class Task(Protocol):
    """The maker of a model's batches."""

    def cost(self, conversation: int) -> float:
        """In any unit, for balancing ranks."""

    def load(self, global_batch: GlobalBatch, packs: Sequence[Sequence[int]]) -> Iterator[Any]:
        """A batch on the host for each pack, even an empty one. Runs ahead of the step, in another thread."""

    def to_device(self, batch: Any) -> Any: ...

    def run_target(self, batch: Any) -> tuple[Any, float]:
        """Adds what the frozen model says, if the batch lacks it. Also returns the FLOPs that took."""
