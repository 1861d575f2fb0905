"""Online training's features: the target reads each batch just before the draft does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_ext.features.batch import Batch, Features
from megatron_ext.target.model import Target


def compute_features(target: Target, batch: Batch) -> Features:
    return Features.of(target.read(batch.tokens, batch.lengths, batch.images), target.head, batch.supervised)


@dataclass(frozen=True)
class LiveFeatures:
    """The `FeatureSource` that runs the target in this process."""

    target: Target

    def cost(self, length: int, supervised: int) -> float:
        return self.target.size.flops([length], supervised)

    def fetch(self, conversations: Sequence[int]) -> None:
        return None

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        flops = self.target.size.flops(batch.lengths, len(batch.supervised))
        return replace(batch, features=compute_features(self.target, batch)), flops
