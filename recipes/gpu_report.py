"""Check and time the package on one GPU, with no network or weights, and write one file that you can send us."""

import argparse
import json
import math
import signal
import sys
from pathlib import Path

from megatron_ext.recipes.launch import logged_exit

from megatron_ext.errors import require
from megatron_ext.gpu_report.runner import PARTS, choose_parts, write_report


def main() -> None:
    parser = argparse.ArgumentParser(prog="megatron-eagle gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default="outputs/gpu-report.json", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit; default: %(default)s")
    parser.add_argument("--only", action="append", choices=[part.name for part in PARTS], help="may be repeated")
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # Raising SystemExit stops the running part too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with logged_exit():
        require(1 <= arguments.minutes < math.inf, f"--minutes {arguments.minutes:g} must be 1 or more.")
        path = arguments.output.expanduser()
        require(not path.is_dir(), f"--output {path} is a folder. Name a file, such as {path / 'gpu-report.json'}.")
        parts = choose_parts(arguments.only or [], arguments.minutes)
        summary = write_report(path, parts, 60 * arguments.minutes)["summary"]
        print(json.dumps(summary, indent=2), f"The whole report is in {path}.", sep="\n")
        sys.exit(1 if summary["problems"] else 0)


if __name__ == "__main__":
    main()
