"""A dry run's time, against three whole runs on a CPU: `python -m benchmarks.dry_runs [key=value ...]`.

Each real run is a new process, and is timed from its start to its exit. The target must be downloaded already.
"""

import logging
import re
import resource
import subprocess
import sys
import time
from importlib.resources import files
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.recipes.overrides import literal

from megatron_ext import api

_CONVERSATIONS, _EVALUATED = 24, 6
_COMMON = ["target=smollm2_135m", "parallel.device=cpu", "eval.max_new_tokens=32"]
_RUNS = {
    "EAGLE-3, live states": ("data.train", ["features.cache=never", "train.epochs=2"]),
    "DSpark, from a cache": ("data.train", ["draft=dspark", "features.cache=always"]),
    "EAGLE-3, generating first": ("generate.prompts", ["generate.max_new_tokens=256"]),
}


def estimated(settings: list[str]) -> str:
    """Returns the dry run's minutes, followed by their parts."""
    logger, lines = logging.getLogger("megatron_ext"), BufferingHandler(capacity=10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(lines)
    try:
        api.train(api.load_config([*settings, "dry_run=true"]))
    finally:
        logger.removeHandler(lines)
    return re.findall(r"time: about (.*\))", "\n".join(line.getMessage() for line in lines.buffer))[0]


def measured(settings: list[str]) -> tuple[float, float]:
    """Returns a real run's seconds by the clock, and those that its threads ran for."""
    started, before = time.monotonic(), _childrens_seconds()
    subprocess.run([sys.executable, "-m", "megatron_ext.recipes.train", *settings], check=True)
    return time.monotonic() - started, _childrens_seconds() - before


def _childrens_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _sample(name: str, count: int, folder: Path) -> str:
    """Writes that many evenly spaced records of a bundled file, and returns the path."""
    lines = (files("megatron_ext.data") / "bundled" / name).read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / name).write_text("".join(lines[:: len(lines) // count][:count]), encoding="utf-8")
    return str(folder / name)


def main(overrides: list[str]) -> None:
    results = []
    for name, (key, own) in _RUNS.items():
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            paths = {key: _sample("train.jsonl", _CONVERSATIONS, folder), "output_dir": str(folder / "run")}
            paths["data.eval"] = _sample("eval.jsonl", _EVALUATED, folder)
            settings = [*_COMMON, *own, *(literal(*path) for path in paths.items()), *overrides]
            estimate, (seconds, busy) = estimated(settings), measured(settings)
        ratio = 60 * float(estimate.split()[0]) / seconds
        results.append(f"{name}: {seconds:.0f} s ({busy:.0f} s of CPU). The dry run gave {ratio:.2f}x that: {estimate}")
    print("\n".join(results))


if __name__ == "__main__":
    main(sys.argv[1:])
