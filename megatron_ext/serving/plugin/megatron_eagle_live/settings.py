"""The plugin's settings, which reach each of vLLM's processes as environment variables."""

import os
from dataclasses import dataclass
from pathlib import Path

_HOME, _SAMPLE, _MAX_GB = "MEGATRON_EAGLE_HOME", "MEGATRON_EAGLE_SAMPLE", "MEGATRON_EAGLE_MAX_GB"


@dataclass(frozen=True)
class Settings:
    """The values of `output_dir`, `serve.sample` and `serve.max_gb`."""

    home: Path
    sample: float = 1.0
    max_gb: float = 20.0

    def __post_init__(self) -> None:
        if not (0 <= self.sample <= 1 and 0 < self.max_gb < float("inf")):
            raise ValueError(f"{_SAMPLE}={self.sample} must be from 0 to 1, and {_MAX_GB}={self.max_gb} above 0.")

    @classmethod
    def from_environment(cls) -> "Settings":
        if not os.environ.get(_HOME):
            raise ValueError(f"{_HOME} is not set. `megatron-eagle serve dry_run=true` prints the whole command.")
        sample, max_gb = os.environ.get(_SAMPLE, cls.sample), os.environ.get(_MAX_GB, cls.max_gb)
        return cls(Path(os.environ[_HOME]).absolute(), float(sample), float(max_gb))

    def as_environment(self) -> dict[str, str]:
        return {_HOME: str(self.home), _SAMPLE: str(self.sample), _MAX_GB: str(self.max_gb)}

    @property
    def current(self) -> Path:
        return self.home / "current"

    @property
    def logs(self) -> Path:
        return self.home / "logs"

    @property
    def logs_read(self) -> Path:
        """The file in which `refresh` says how far it has read each log."""
        return self.home / "logs_read.json"
