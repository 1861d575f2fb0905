"""Settings for the vLLM that the recipes start, and for timing it."""

from dataclasses import dataclass, field

from megatron_ext.errors import require, require_positive

# The flags that the recipes set, or need to be unset. The first two keep the engine on loopback.
_OURS: tuple[str, ...] = ("--host", "--uds", "--port", "--model", "--served-model-name", "--api-key")
_OURS += ("--speculative-config", "--kv-transfer-config")


@dataclass
class EngineConfig:
    """The `engine` keys."""

    python: str | None = None
    tensor_parallel: int = 1
    args: list[str] = field(default_factory=list)
    start_timeout_s: float = 3600.0

    def __post_init__(self) -> None:
        require_positive("engine", self, "tensor_parallel", "start_timeout_s")
        for word in self.args:
            flag = word.partition("=")[0].partition(".")[0].replace("_", "-")
            require(
                len(flag) < 3 or not any(ours.startswith(flag) for ours in _OURS),  # vLLM accepts abbreviated flags.
                f"engine.args has {flag}, which the recipes set themselves or need unset. Remove it.",
            )


@dataclass
class SpeedupConfig:
    """The `speedup` keys."""

    concurrencies: list[int] = field(default_factory=lambda: [1, 8, 32])
    chain_lengths: list[int] = field(default_factory=lambda: [1, 3, 5])
    waves: int = 4
    repeats: int = 3
    as_logged: bool = False

    def __post_init__(self) -> None:
        require_positive("speedup", self, "waves", "repeats")
        for key, most in (("concurrencies", 4096), ("chain_lengths", 64)):
            values = getattr(self, key)
            require(values and all(0 < n <= most for n in values), f"speedup.{key}={values} must list 1 to {most}.")
