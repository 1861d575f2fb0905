"""The draft's forward and backward pass, with the paper's objective: time, gradient and memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.arena import contestant, corpus_case, made_up_case
from benchmarks.gauges import spread
from benchmarks.workload import Workload
from megatron_ext.eagle3.cost import Flops
from megatron_ext.eagle3.plan import counted
from megatron_ext.gpu_report.cases import gradient_difference, seconds

SETTINGS = ["draft.vocab_size=8192", "draft.fc_norm=false", "draft.norm_output=false", "draft.intermediate_size=null"]
DEPTH, CONVERSATIONS = 7, 4


def compare_speed(workload: Workload, scratch: Path, peers: Sequence[str], rounds: int, tiny: bool) -> None:
    """Each round takes the next few conversations, and gives every contestant and batching a turn."""
    device, draft = workload.session.world.device.type, workload.session.config.draft
    case, shares = corpus_case(scratch / "step", workload), []
    with ExitStack() as stack:
        field = [stack.enter_context(contestant(name)) for name in ("ours", *peers)]
        turns = [
            (one, how) for one in field for how in one.load(case, device, DEPTH, draft.chunk_rows, workload.kernels)
        ]
        paths = [scratch / f"gradient-{number}.safetensors" for number in range(len(field))]
        for one, path in zip(field, paths, strict=True):  # This warms each up, too.
            one.call("gradient", indices=list(range(CONVERSATIONS)), path=path)
        times = np.zeros((len(turns), rounds))
        for turn in range(rounds):
            indices = [(turn * CONVERSATIONS + n) % len(workload.corpus) for n in range(CONVERSATIONS)]
            peak = _product_flops_per_s(device, 64 if tiny else 2048 if device == "cpu" else 8192)
            times[:, turn] = [one.call("time", indices=indices, batching=batching) for one, batching in turns]
            shares.append(100 * _useful_flops(workload, indices) / times[0, turn] / peak)
    ours = times[0]
    print(f"Draft step (K = {DEPTH}, {CONVERSATIONS} conversations, {rounds} rounds): ours takes {spread(ours)} s")
    for (one, batching), theirs in sorted(zip(turns[1:], times[1:], strict=True), key=lambda pair: np.median(pair[1])):
        print(f"  {spread(theirs / ours)} times as fast as {one.name}, {batching}")
    for name, path in zip(peers, paths[1:], strict=True):
        error = gradient_difference(load_file(paths[0]), load_file(path))
        print(f"  largest relative difference from a gradient of {name}: {error:.1e}")
    print(f"  useful FLOP/s: {spread(shares, '.0f')} % of a large matrix product's")


def _useful_flops(workload: Workload, indices: list[int]) -> float:
    """Of the rows that the loss counts, and no others."""
    flops, total = Flops.of(workload.spec, frozen_head=False), 0.0
    for example in (workload.corpus[index] for index in indices):
        total += len(example.mask) * flops.per_token + example.mask.sum() * flops.per_label
        for depth, rows in enumerate(counted(example.mask, DEPTH)):
            total += flops.depth(depth, int(rows.sum()), int((np.flatnonzero(rows) + 1).sum()))
    return total


def _product_flops_per_s(device: str, size: int) -> float:
    matrix = torch.randn(size, size, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(4))


def compare_memory(workload: Workload, scratch: Path, peers: Sequence[str], tiny: bool) -> None:
    """Each figure is the first step of a fresh process."""
    device, draft = workload.session.world.device.type, workload.session.config.draft
    lengths = short, usual, long = [32, 64, 256] if tiny else [1024, 2048, 8192]
    case = made_up_case(scratch / "memory", workload.new_draft(), workload.session.embedding_and_head, lengths)

    def megabytes(name: str, length: int, depth: int = DEPTH) -> float:
        with contestant(name) as one:
            one.load(case, device, depth, draft.chunk_rows, workload.kernels)
            return one.call("memory", indices=[lengths.index(length)]) / 1e6

    ours = megabytes("ours", usual)
    print(f"Extra peak memory at {usual:,} tokens (draft.chunk_rows={draft.chunk_rows}): ours is {ours:,.0f} MB")
    for name in peers:
        theirs = megabytes(name, usual)
        print(f"  {ours / theirs:.2f} of the {theirs:,.0f} MB of {name}")
    by_length, by_depth = megabytes("ours", long) / megabytes("ours", short), ours / megabytes("ours", usual, depth=3)
    print(f"  {long:,} tokens against {short:,}: {by_length:.2f}; K = 7 against K = 3: {by_depth:.2f}")
