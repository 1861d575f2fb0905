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


@dataclass
class MonitorConfig:
    """The `monitor` keys."""

    server: str | None = None
    api_key_env: str | None = None

    def __post_init__(self) -> None:
        require(
            self.server is None or self.server.startswith(("http://", "https://")),
            "monitor.server must be a URL, as in monitor.server=http://127.0.0.1:8000.",
        )

    @property
    def url(self) -> str:
        """The server's root. The user may have given the address of its API or of its metrics."""
        return str(self.server).rstrip("/").removesuffix("/v1").removesuffix("/metrics")
