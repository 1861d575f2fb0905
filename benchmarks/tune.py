"""Tries settings at equal time, on a split of the training file."""

import argparse
import shlex
import time

from benchmarks.workload import open_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["experiment=smollm2_cpu"], help="shared by all trials")
    parser.add_argument("--trial", action="append", required=True, help="one trial's overrides, in one argument")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, not the wall clock")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for trial in arguments.trial:
        with open_workload([*arguments.overrides, *shlex.split(trial)]) as workload:
            (point,) = workload.train_for(arguments.seconds, chains=(3, 7), clock=clock)
        figures = "  ".join(f"chain of {chain}: {value:.3f}" for chain, value in point.acceptance.items())
        print(f"{figures}  {point.tokens:>9,} tokens  {trial}", flush=True)


if __name__ == "__main__":
    main()
