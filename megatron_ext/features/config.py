"""Settings for where the target's hidden states come from."""

from dataclasses import dataclass

from megatron_ext.errors import require_choice, require_positive


@dataclass
class FeaturesConfig:
    cache: str = "auto"
    dir: str | None = None
    shard_tokens: int = 8192

    def __post_init__(self) -> None:
        require_choice("features.cache", self.cache, ["auto", "always", "never"])
        require_positive("features", self, "shard_tokens")
