"""Tells a name on the hub from a path of this machine, which is private."""

import re
from pathlib import Path


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII) is not None


def looks_public(name: str) -> bool:
    return is_hub_id(name) and not Path(name).exists()


def public_name(name: str) -> str:
    """A hub id as it is, and a path without its folders."""
    return name if looks_public(name) else Path(name).name
