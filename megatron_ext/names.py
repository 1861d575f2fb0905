"""Tells a hub id, which is public, from a local path, which is private."""

import re
from pathlib import Path


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII) is not None


def looks_public(name: str) -> bool:
    return is_hub_id(name) and not Path(name).exists()


def public_name(name: str) -> str:
    """Returns a hub id unchanged, and only the last component of a path."""
    return name if looks_public(name) else Path(name).name
