"""Runs the report's parts within a time budget, and keeps its file valid. It needs no working torch."""

import logging
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from megatron_ext.files import read_journal, write_json
from megatron_ext.gpu_report.part import SHOW_STACKS
from megatron_ext.gpu_report.summary import OUT_OF_TIME, PEER_PACKAGES, summarise

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PACKAGES = ["megatron-eagle", "torch", "triton", "transformers", "megatron-core", "transformer-engine", "numpy"]
_PACKAGES += ["flash-attn", "fla-core", "specforge", "speculators", "nemo-automodel"]
_ALONE_AND_OFFLINE = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "HF_HUB_OFFLINE": "1"}
_CHECKOUT = Path(__file__).parents[2]
"""The repository's root, if the package runs from one."""
_ENDING_S = 6.0
"""The seconds kept back from the budget for stopping the last part."""


@dataclass(frozen=True)
class Part:
    """A piece of the report that runs in its own process, so that a crash or a hang affects nothing else."""

    name: str
    function: str
    """The function to call with a `Journal`, as `module:name`."""
    weight: float
    """The part's relative share of the time budget."""
    needs: str | None = None
    """A package without which the part is skipped."""
    after: str | None = None
    """The earlier part whose files this one reads."""
    compares: bool = False
    """True if the part times the paper's objective against the peers, and not a default run."""
    least_left_s: float = 0
    """An unnamed part is skipped if fewer seconds than this are left, which saves time for the later timings."""

    @property
    def is_in_benchmarks(self) -> bool:
        return self.function.startswith("benchmarks.")

    def why_skipped(self) -> str | None:
        """Returns the reason why this installation can't run the part, or None if it can."""
        if self.is_in_benchmarks and not (_CHECKOUT / "benchmarks" / "peer_report.py").exists():
            return "the code that times other trainers is not in the wheel. Run `make gpu-report` in a checkout"
        return f"{self.needs} is not installed" if self.needs and find_spec(self.needs) is None else None


COMPARING_MINUTES = 20
"""The budget from which the comparisons run without being named. The peers compile for minutes."""
PARTS = [
    # The first part's weight allows for reading the libraries from a cold disk. Unused time goes to later parts.
    Part("device", "megatron_ext.gpu_report.checks:describe_device", 3),
    Part("checks", "megatron_ext.gpu_report.checks:run_gpu_tests", 8),
    Part("workload", "megatron_ext.gpu_report.stages:prepare", 4),
    Part("eagle3", "megatron_ext.gpu_report.stages:time_eagle3", 12, after="workload"),
    Part("dspark", "megatron_ext.gpu_report.stages:time_dspark", 8, after="workload"),
    Part("passes", "megatron_ext.gpu_report.passes:time_passes", 8),
    Part("preflight", "megatron_ext.gpu_report.jobs:run_preflight", 3, least_left_s=180),
    Part("job", "megatron_ext.gpu_report.jobs:run_job", 4, least_left_s=180),
    Part("generate", "megatron_ext.gpu_report.stages:time_generation", 8, after="workload"),  # It takes all its time.
    Part("torch", "megatron_ext.gpu_report.speed:time_ours", 3, compares=True),  # Its gradient is the reference.
    Part("triton", "megatron_ext.gpu_report.speed:time_ours", 3, compares=True),
    *(
        Part(name, "benchmarks.peer_report:time_peer", 8, package, compares=True)
        for name, package in PEER_PACKAGES.items()
    ),
    Part("layouts", "megatron_ext.gpu_report.layouts:run_layouts", 2, least_left_s=40),
]


def choose_parts(only: Sequence[str], minutes: float) -> list[Part]:
    """Returns the parts that are named, with those that they need, or else all that suit the budget."""
    if not only:
        return [part for part in PARTS if not part.compares or minutes >= COMPARING_MINUTES]
    names = {"device", *only}
    names |= {part.after for part in PARTS if part.name in names and part.after}
    return [replace(part, least_left_s=0) for part in PARTS if part.name in names]


def write_report(path: Path, parts: Sequence[Part], seconds: float) -> dict[str, Any]:
    """Writes `path` at once, and again after each part."""
    deadline, env = time.monotonic() + seconds - _ENDING_S, os.environ | _ALONE_AND_OFFLINE
    env.pop("TRITON_INTERPRET", None)
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "summary": {}, "versions": _versions(), "parts": {}}
    for part in parts:
        reason = part.why_skipped()
        report["parts"][part.name] = {"status": "skipped", "reason": reason} if reason else {"status": "not run"}
    waiting = [part for part in parts if report["parts"][part.name]["status"] == "not run"]
    with TemporaryDirectory(prefix="gpu-report-") as scratch:
        while True:
            report["summary"] = summarise(report["parts"])
            write_json(path, report)
            if not waiting:
                return report
            if report["summary"]["device"] == "cpu":
                env["TRITON_INTERPRET"] = "1"
            part = waiting.pop(0)
            if part.least_left_s and deadline - time.monotonic() < part.least_left_s:
                report["parts"][part.name] = {"status": "skipped", "reason": OUT_OF_TIME}
                logger.info("%s: skipped for lack of time. --only %s runs it.", part.name, part.name)
                continue
            # Most parts end well inside their shares, so a slow one may borrow against half of the later ones'.
            limit = (deadline - time.monotonic()) * part.weight / (part.weight + sum(p.weight for p in waiting) / 2)
            logger.info("Running %s, for at most %.0f s.", part.name, limit)
            result = report["parts"][part.name] = run_part(part, Path(scratch), env, limit)
            logger.info("%s: %s after %.0f s.", part.name, result["status"], result["seconds"])


def run_part(part: Part, scratch: Path, env: dict[str, str], limit: float) -> dict[str, Any]:
    """Runs one part. The steps that it finished are kept, whatever happens to its process."""
    journal, log = scratch / f"{part.name}.jsonl", scratch / f"{part.name}.log"
    journal.touch()
    arguments = [part.function, str(journal), str(time.time() + limit)]
    command = [sys.executable, "-m", "megatron_ext.gpu_report.part", *arguments]
    folder = _CHECKOUT if part.is_in_benchmarks else None  # `python -m` imports from its working directory.
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)
    exit_status = _wait(process, limit)
    steps = dict(read_journal(journal))  # A step's last line replaces its earlier ones.
    passed = exit_status == 0 and all(step["status"] in ("passed", "skipped") for step in steps.values())
    status = "passed" if passed else "timed out" if exit_status is None else "failed"
    result = {"status": status, "seconds": round(time.monotonic() - started, 1), "steps": steps}
    if not passed:
        result |= {"exit_status": exit_status, "log": log.read_text(errors="replace").splitlines()[-100:]}
    return result


def _wait(process: subprocess.Popen[bytes], limit: float) -> int | None:
    """Returns the process's exit status, or None if it ran out of time. It then kills the process's whole group."""
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        process.send_signal(SHOW_STACKS)
        time.sleep(1)
        return None
    finally:
        with suppress(ProcessLookupError):  # All of them have ended.
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver may not end for a long time.
            process.wait(_ENDING_S - 2)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
