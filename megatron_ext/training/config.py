"""Settings for the length of a run, its batches and its checkpoints."""

from dataclasses import dataclass

from megatron_ext.errors import require, require_at_least, require_positive
from megatron_ext.sections import Section


@dataclass
class TrainConfig(Section):
    """The `train` keys."""

    epochs: int | None = None
    max_steps: int | None = None
    seed: int = 0
    global_batch_size: int = 32
    micro_batch_tokens: int = 8192
    patience: int | None = None
    exit_after_steps: int | None = None
    max_skipped_steps: int = 5
    exit_margin_s: float = 180.0
    deterministic: bool = False
    minutes: float | None = None

    def __post_init__(self) -> None:
        lengths = ("epochs", "max_steps", "patience", "exit_after_steps", "max_skipped_steps")
        require_positive("train", self, *lengths, "minutes", "global_batch_size", "micro_batch_tokens")
        require_at_least(0, "train", self, "exit_margin_s")
        require(0 <= self.seed < 2**64, f"train.seed={self.seed} must be 0 or more, and less than 2^64.")

    def most_steps(self, steps_per_epoch: int) -> int | None:
        """Returns the step limit from `epochs` or `max_steps`, whichever comes first, or None if neither is set."""
        limits = [self.epochs and self.epochs * steps_per_epoch, self.max_steps]
        return min(filter(None, limits), default=None)


@dataclass
class CheckpointConfig:
    """The `checkpoint` keys."""

    every: int = 500
    keep: int = 2
    path: str | None = None

    def __post_init__(self) -> None:
        require_positive("checkpoint", self, "every", "keep")
