"""Settings for the vLLM that the recipes start, and for timing it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_ext.errors import require, require_positive

# The flags that the recipes set, or need to be unset. The first two keep the engine on loopback.
_OURS: tuple[str, ...] = ("--host", "--uds", "--port", "--model", "--served-model-name", "--api-key")
_OURS += ("--speculative-config", "--kv-transfer-config")
# The last two would start a server that has no middleware.
_SET_BY_SERVE = ("--model", "--speculative-config", "--worker-extension-cls", "--grpc", "--headless")


def has_flag(words: Sequence[str], *flags: str) -> bool:
    """Returns True if vLLM would read one of the words as one of the flags. It accepts abbreviated flags."""
    return any(len(given) > 2 and flag.startswith(given) for given in map(_flag_of, words) for flag in flags)


def _flag_of(word: str) -> str:
    return word.partition("=")[0].partition(".")[0].replace("_", "-")


@dataclass
class EngineConfig:
    """The `engine` keys."""

    python: str | None = None
    tensor_parallel: int = 1
    args: list[str] = field(default_factory=list)
    start_timeout_s: float = 3600.0

    def __post_init__(self) -> None:
        require_positive("engine", self, "tensor_parallel", "start_timeout_s")

    def require_no_reserved_flag(self, recipe: str) -> None:
        for word in self.args:
            require(
                not has_flag([word], *(_SET_BY_SERVE if recipe == "serve" else _OURS)),
                f"engine.args has {_flag_of(word)}, which the recipes set themselves or need unset. Remove it.",
            )


@dataclass
class ServeConfig:
    """The `serve` keys."""

    sample: float = 1.0
    max_gb: float = 20.0

    def __post_init__(self) -> None:
        require(0 <= self.sample <= 1, f"serve.sample={self.sample} must be from 0 to 1.")
        require_positive("serve", self, "max_gb")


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
