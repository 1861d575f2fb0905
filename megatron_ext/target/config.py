"""Settings for the target model."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.errors import require, require_choice


@dataclass
class TargetConfig:
    """The `target` keys."""

    name: str | None = None
    revision: str | None = None
    dtype: str = "auto"
    attention: str | None = None
    fp8: Any = "auto"
    shard: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("target.dtype", self.dtype, ["auto", "float32", "bfloat16", "float16"])
        require(self.fp8 == "auto" or isinstance(self.fp8, bool), f"target.fp8={self.fp8} must be auto, true or false.")
