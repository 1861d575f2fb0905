"""Tries settings at equal time or equal tokens, on a split of the training file. The first trial is the base.

With `data.eval`, each is scored on its prompts too. Report those figures, and choose by the split's.
"""

import argparse
import shlex
import time

from benchmarks.workload import open_workload
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.evaluation.intervals import Rounds, paired_difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["experiment=smollm2_cpu"], help="shared by all trials")
    parser.add_argument("--trial", action="append", required=True, help="one trial's overrides, in one argument")
    parser.add_argument("--seconds", type=float, help="for each trial. Without it, each takes its train.epochs")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, not the wall clock")
    parser.add_argument("--share", type=float, default=1, help="of the conversations to train on")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    bases: dict[str, dict[int, Rounds]] = {}
    for trial in arguments.trial:
        with open_workload([*arguments.overrides, *shlex.split(trial)], arguments.seconds, arguments.share) as workload:
            point = workload.train(arguments.seconds, clock)
            print(f"{trial or 'base'}: {point.tokens:,} tokens in {point.seconds:.0f} s")
            scoring = {"data.eval": workload.scoring} if workload.session.config.data.eval else {}
            for name, answers in ({"held out": workload.tuning} | scoring).items():
                rounds = workload.rounds(point.draft, answers, (3, 7))
                figures = (_figure(chain, rounds[chain], bases.get(name, {}).get(chain)) for chain in rounds)
                print(f"  {name:<9}", *figures, sep="  ", flush=True)
                bases.setdefault(name, rounds)


def _figure(chain: int, rounds: Rounds, base: Rounds | None) -> str:
    figure = f"chain of {chain}: {tally_prompts(rounds, chain)['acceptance_length']:.3f}"
    if base and (interval := paired_difference(rounds, base)["difference_interval"]):
        return f"{figure} ({interval[0]:+.3f} to {interval[1]:+.3f})"
    return figure


if __name__ == "__main__":
    main()
