"""Runs the benchmarks in turn. Overrides choose the data and the device, as in data.train=FILE parallel.device=cpu."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import (
    block_agreement,
    context,
    counts,
    lengths,
    mtp,
    overheads,
    pipeline,
    preparation,
    repeats,
    scale,
    states,
    step,
    sweep,
)
from benchmarks.arena import PEERS
from benchmarks.race import Race
from benchmarks.workload import open_workload
from megatron_ext import api
from megatron_ext.parallel.world import choose_device

NAMES = ["step", "memory", "dspark", "race", "loop", "counts", "lengths", "monitoring", "preparation", "estimate"]
NAMES += ["pipeline", "scale", "states", "sweep", "context", "repeats"]
NAMES += ["mtp", "mtp_memory", "block_agreement"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", action="append", choices=NAMES)
    parser.add_argument("--rounds", type=int, default=15, help="of the step, dspark, mtp and states benchmarks")
    parser.add_argument(
        "--peer",
        action="append",
        choices=[*PEERS, "ours"],
        help="default: all. The race is against speculators. Ours against itself shows a measure's noise",
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the sizes that no other option sets, to try it out")
    parser.add_argument("--trial-seconds", type=float, default=40, help="of each training in sweep and context")
    parser.add_argument("--peer-lr", action="append", type=float, help="rates to tune the peer over")
    parser.add_argument("--peer-batch", action="append", type=int, help="tokens a step to tune the peer over")
    parser.add_argument("--chats", type=int, default=2, help="of the repeats benchmark")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    overrides = ["experiment=smollm2_cpu", "output_dir=outputs/bench", *arguments.overrides]
    device = choose_device(api.load_config(overrides).parallel).type
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else f'{torch.get_num_threads()} CPU threads'}.")
    for name in arguments.only or NAMES:
        with TemporaryDirectory() as scratch:
            run(name, overrides, device, Path(scratch), arguments)


def run(name: str, overrides: list[str], device: str, scratch: Path, arguments: argparse.Namespace) -> None:
    peers, tiny = arguments.peer or PEERS, arguments.tiny
    only_peer = "ours" if "ours" in peers else "speculators"
    match name:
        case "step":
            with open_workload([*overrides, *step.SETTINGS]) as workload:
                step.compare_speed(workload, scratch, peers, arguments.rounds, tiny)
        case "memory":
            with open_workload([*overrides, *step.SETTINGS]) as workload:
                step.compare_memory(workload, scratch, peers, tiny)
        case "dspark":
            with open_workload([*overrides, *step.DSPARK]) as workload:
                step.compare_dspark(workload, scratch, peers, arguments.rounds, tiny)
        case "mtp":
            mtp.compare_speed(api.load_config(overrides).draft, device, scratch, only_peer, arguments.rounds, tiny)
        case "mtp_memory":
            mtp.compare_memory(api.load_config(overrides).draft, device, scratch, only_peer, tiny)
        case "race":
            rates, batches = arguments.peer_lr or [2e-3, 4e-3, 8e-3], arguments.peer_batch or [1024, 512, 2048]
            Race(overrides, only_peer, rates, batches, arguments.seeds, scratch).run()
        case "sweep":
            sweep.compare(overrides, arguments.trial_seconds, arguments.seeds)
        case "context":
            context.compare(overrides, arguments.trial_seconds, arguments.seeds, tiny)
        case "loop":
            features = f"features.dir={api.load_config(overrides).features_folder}"
            api.train(api.load_config([*overrides, features, f"output_dir={scratch}", "train.exit_after_steps=40"]))
            overheads.loop_share(scratch, api.load_config(overrides).features_folder)
        case "counts":
            counts.count(scratch, peers[0], tiny)
        case "block_agreement":
            block_agreement.compare(overrides, scratch, peers, tiny)
        case "lengths":
            lengths.memory_by_length(scratch, tiny)
        case "monitoring":
            overheads.monitoring(device, tiny)
        case "preparation":
            preparation.measure(overrides, scratch, tiny)
        case "pipeline":
            pipeline.compare(overrides, scratch)
        case "repeats":
            repeats.compare(overrides, scratch, arguments.chats, tiny)
        case "scale":
            scale.measure(scratch, tiny)
        case "states":
            states.measure(scratch, device, arguments.rounds, tiny)
        case "estimate":
            overheads.memory_estimate(overrides, scratch, tiny)


if __name__ == "__main__":
    main()
