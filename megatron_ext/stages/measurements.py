"""Ties what was measured in a run's folder to the draft that it was measured on."""

import logging
from pathlib import Path
from typing import Any

from megatron_ext.files import digest, file_digest, publish, read_json
from megatron_ext.monitoring.report import write_report

logger = logging.getLogger(__name__)

MEASUREMENTS = ("eval.json", "speedup.json")


def draft_digest(folder: Path) -> str:
    """A short name for an exported draft's tensors, which a measurement stores under this function's name."""
    return digest([file_digest(path) for path in sorted(folder.glob("model*.safetensors"))])


def measurements_of(draft: Path) -> dict[str, dict[str, Any]]:
    """Those beside the folder `draft` that were taken from its very tensors, by file name."""
    found = {name: _read(draft.parent / name) for name in MEASUREMENTS if (draft.parent / name).exists()}
    exported = draft_digest(draft) if found else None
    return {name: report for name, report in found.items() if report.get("draft_digest") == exported}


def set_aside_stale(draft: Path, replaced: str) -> None:
    """After an export over a draft with the digest `replaced`, moves away what was measured on another.

    The first release's `eval.json` has no digest, and is taken to be the replaced draft's.
    """
    run = draft.parent
    found = [run / name for name in MEASUREMENTS if (run / name).exists()]
    exported = draft_digest(draft) if found else None
    stale = [path for path in found if _read(path).get("draft_digest", replaced) != exported]
    for path in stale:
        set_aside(path)
    if stale and (run / "report.html").exists():
        write_report(run)


def set_aside(path: Path) -> None:
    """Under a name from its content, so that none replaces another."""
    aside = path.parent / "earlier" / f"{path.stem}-{file_digest(path)[:16]}{path.suffix}"
    aside.parent.mkdir(exist_ok=True)
    publish(path, aside)
    logger.info("%s is not this draft's, so it is now %s.", path, aside)


def _read(path: Path) -> dict[str, Any]:
    """A damaged file is no draft's."""
    try:
        return dict(read_json(path))
    except (ValueError, TypeError):
        logger.warning("%s is damaged.", path)
        return {"draft_digest": None}
