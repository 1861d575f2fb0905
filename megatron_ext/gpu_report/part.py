"""Runs one part in its own process: `python -m megatron_ext.gpu_report.part MODULE:FUNCTION JOURNAL DEADLINE`."""

import faulthandler
import json
import logging
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SHOW_STACKS = signal.SIGUSR2


class Journal:
    """The record of a part's steps. Each is written when it starts, so the report can name a crash or a hang."""

    def __init__(self, path: Path, deadline: float) -> None:
        self._path, self._deadline, self.part = path, deadline, path.stem
        self.scratch = path.parent
        """A folder that all parts share."""

    @contextmanager
    def step(self, name: str) -> Iterator[dict[str, Any]]:
        """Yields a dict for the step's figures. An exception ends only the step, and is recorded with them."""
        self._append(name, {"status": "unfinished"})
        result: dict[str, Any] = {"status": "passed"}
        started = time.monotonic()
        try:
            yield result
        except Exception:
            result.update(status="failed", traceback=traceback.format_exc().splitlines()[-40:])
        self._append(name, result | {"seconds": round(time.monotonic() - started, 1)})

    def seconds_left(self) -> float:
        return self._deadline - time.time()

    def skip(self, name: str, reason: str) -> None:
        self._append(name, {"status": "skipped", "reason": reason})

    def _append(self, name: str, result: dict[str, Any]) -> None:
        # JSON has no NaN or infinity, so such a figure becomes text.
        line = json.dumps([name, json.loads(json.dumps(result), parse_constant=str)])
        with self._path.open("a") as file:
            print(line, file=file)


def at_most(error: float, limit: float) -> dict[str, float]:
    """Returns a check's figures, or raises if the error is above the limit."""
    if not error <= limit:
        raise AssertionError(f"The relative error is {error:.1e}, and rounding explains {limit:.0e}.")
    return {"error": error, "limit": limit}


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("megatron_ext").setLevel(logging.INFO)
    pkgutil.resolve_name(sys.argv[1])(Journal(Path(sys.argv[2]), float(sys.argv[3])))
