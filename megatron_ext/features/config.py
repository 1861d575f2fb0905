"""Settings for where the target's hidden states come from."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import require, require_at_least, require_choice, require_positive


@dataclass
class FeaturesConfig:
    """The `features` keys."""

    cache: str = "auto"
    dir: str | None = None
    shard_tokens: int = 8192
    kept_tokens: int = 8192
    capture: bool = True
    server: Any = None
    api_key_env: str | None = None
    timeout_s: float = 120.0

    def __post_init__(self) -> None:
        require_choice("features.cache", self.cache, ["auto", "always", "never"])
        require_positive("features", self, "shard_tokens", "timeout_s")
        require_at_least(0, "features", self, "kept_tokens")
        for url in self.servers:
            require(
                isinstance(url, str) and url.startswith(("http://", "https://")) and not set("@?#") & set(url),
                "features.server must look like http://HOST:PORT, or list several such. A key goes in the variable "
                "that features.api_key_env names, never in the address.",
            )

    @property
    def servers(self) -> list[str]:
        return self.server if isinstance(self.server, list) else [] if self.server is None else [self.server]
