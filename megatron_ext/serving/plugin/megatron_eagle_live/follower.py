"""Follows the home's `current`."""

from typing import Any

from .settings import Settings


async def follow(engine: Any, settings: Settings) -> None:
    """Runs for as long as the API server does."""
