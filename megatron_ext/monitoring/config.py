"""Settings for logs, trackers and profiles."""

from dataclasses import dataclass, field

from megatron_ext.errors import require, require_at_least, require_positive


@dataclass
class LogConfig:
    """The `log` keys."""

    every: int = 10
    tensorboard: bool = True
    wandb_project: str | None = None
    profile_steps: list[int] = field(default_factory=list)
    straggler_threshold: float = 1.3
    straggler_patience: int = 3

    def __post_init__(self) -> None:
        require_positive("log", self, "every", "straggler_patience")
        require_at_least(1, "log", self, "straggler_threshold")
        require(
            all(type(step) is int and step > 0 for step in self.profile_steps),
            f"log.profile_steps={self.profile_steps} must list steps, counted from 1.",
        )
