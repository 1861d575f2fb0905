"""Settings for the target model."""

from dataclasses import dataclass

from megatron_ext.errors import require_choice


@dataclass
class TargetConfig:
    """The `target` keys."""

    name: str | None = None
    revision: str | None = None
    dtype: str = "auto"
    attention: str | None = None
    shard: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("target.dtype", self.dtype, ["auto", "float32", "bfloat16", "float16"])
