"""Settings for how many logged calls a refresh trains on, and how many versions it keeps."""

from dataclasses import dataclass

from megatron_ext.errors import require_at_least, require_positive


@dataclass
class RefreshConfig:
    """The `refresh` keys."""

    max_new: int = 100_000
    max_old: int = 50_000
    keep: int = 2

    def __post_init__(self) -> None:
        require_positive("refresh", self, "max_new", "keep")
        require_at_least(0, "refresh", self, "max_old")
