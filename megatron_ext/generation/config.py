"""Settings for having the target write the training conversations."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import require, require_at_least, require_at_most, require_positive


@dataclass
class GenerateConfig:
    """The `generate` keys."""

    prompts: Any = None
    num_prompts: int = 20_000
    output: str | None = None
    max_new_tokens: int = 1024
    max_prompt_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    batch_size: int | None = None
    server: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    concurrency: int | None = None
    timeout_s: float = 600.0
    retries: int = 6

    def __post_init__(self) -> None:
        counts = ("num_prompts", "max_new_tokens", "max_prompt_tokens", "batch_size", "concurrency", "timeout_s")
        require_positive("generate", self, *counts, "repetition_penalty")
        require_at_least(0, "generate", self, "temperature", "retries", "top_k", "min_p")
        for name, most in {"min_p": 1, "timeout_s": 10**9, "concurrency": 4096, "retries": 1000}.items():
            require_at_most(most, "generate", self, name)
        require(0 < self.top_p <= 1, f"generate.top_p={self.top_p} must be above 0 and at most 1.")
        if self.server is not None:
            require(
                self.server.startswith(("http://", "https://")) and not set("@?#") & set(self.server),
                "generate.server must look like http://HOST:PORT/v1. A key goes in the variable that "
                "generate.api_key_env names, never in the address.",
            )
