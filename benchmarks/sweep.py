"""The default rate and batch against others around them, at equal time."""

from benchmarks.gauges import clock_for
from benchmarks.workload import open_workload

_AROUND = [(1, 1), (0.5, 1), (2, 1), (1, 0.5), (1, 2)]
"""Factors for the rate and for the batch."""


def compare(overrides: list[str], seconds: float, seeds: int) -> None:
    with open_workload(overrides, seconds) as workload:
        config, clock = workload.session.config, clock_for(workload.session.world.device.type)
    print(f"A chain of 3 on the held-out split after {seconds:g} s, as a mean over {seeds} seeds:")
    gains = []
    for rate, batch in _AROUND:
        trial = [f"optimizer.lr={rate * config.optimizer.lr:g}"]
        trial += [f"train.global_batch_size={max(int(batch * config.train.global_batch_size), 1)}"]
        reached = []
        for seed in range(seeds):
            with open_workload([*overrides, *trial, f"train.seed={seed}"], seconds) as workload:
                point = workload.train(seconds, clock)
                reached.append(workload.acceptance(point.draft, workload.tuning))
        gains.append(sum(reached) / seeds - 1)
        print(f"  {' '.join(trial)}: {1 + gains[-1]:.3f} ({min(reached):.3f} to {max(reached):.3f})", flush=True)
    print(f"The defaults, which are first, have {gains[0] / (max(gains) or 1):.2f} of the best gain.")
