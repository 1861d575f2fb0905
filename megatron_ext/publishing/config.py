"""Settings for pushing an exported draft to the hub."""

from dataclasses import dataclass

from megatron_ext.errors import require
from megatron_ext.names import is_hub_id


@dataclass
class ExportConfig:
    """The `export` keys."""

    push_to: str | None = None
    private: bool = True

    def __post_init__(self) -> None:
        require(
            self.push_to is None or is_hub_id(self.push_to),
            f"export.push_to={self.push_to} is no repository on the hub. Name one as OWNER/NAME.",
        )
