"""Reads the home's `served` folder, where each server's totals are kept by day."""

from pathlib import Path
from typing import Any

from megatron_ext.errors import UserError
from megatron_ext.files import DamagedFile, read_json, require_version
from megatron_ext.serving.plugin.megatron_eagle_live.acceptance import FOLDER, FORMAT_VERSION, Days


def read_record(path: Path) -> tuple[Days, dict[str, Any]]:
    """Returns one server's days, and the whole of its file."""
    stored = read_json(path)
    try:
        require_version(stored["version"], FORMAT_VERSION, path)
        return Days.stored(stored["days"]), stored
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFile(f"{path} is damaged: it is not a server's record. Restore or delete it.") from error


def served_days(home: Path) -> tuple[Days, list[str]]:
    """Returns the sum of all servers' days, and the names of the files that can't be read.

    Such a file must not stop a promotion, whose page this is for.
    """
    total, unreadable = Days(), []
    for path in sorted((home / FOLDER).glob("[!.]*.json")):
        try:
            days, _ = read_record(path)
        except (UserError, OSError):
            unreadable.append(path.name)
            continue
        for (day, version), counts in days.totals.items():
            total.add(counts, version, day)
    return total, unreadable
