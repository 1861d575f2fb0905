"""Chooses the logs of a refresh that names none."""

from pathlib import Path

from megatron_ext.config import Config


def with_default_logs(config: Config, folder: Path) -> Config:
    """Returns a config that trains on `folder`, unless `data.train` or `generate.prompts` is set."""
    return config.fill({} if config.generate.prompts else {"data.train": str(folder)}, "the folder where serve logs")
