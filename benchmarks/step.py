"""The draft's forward and backward pass, with the paper's objective: time, gradient and memory."""

import statistics
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.arena import PEERS, contestant, corpus_case, made_up_case
from benchmarks.gauges import seconds, spread
from benchmarks.workload import Workload
from megatron_ext.eagle3.cost import Flops
from megatron_ext.eagle3.plan import counted

SETTINGS = ["draft.vocab_size=8192", "draft.fc_norm=false", "draft.norm_output=false", "draft.intermediate_size=null"]
DEPTH, CONVERSATIONS = 7, 4


def compare_speed(workload: Workload, scratch: Path, rounds: int) -> None:
    """Each round takes the next few conversations, and gives every contestant and batching a turn."""
    device, chunk_rows = workload.session.world.device.type, workload.session.config.draft.chunk_rows
    case = corpus_case(scratch / "step", workload)
    times: dict[tuple[str, str], list[float]] = {}
    shares = []
    with ExitStack() as stack:
        field = [stack.enter_context(contestant(name)) for name in ("ours", *PEERS)]
        turns = [(one, batching) for one in field for batching in one.load(case, device, DEPTH, chunk_rows)]
        for one in field:  # This warms each up, too.
            one.call("gradient", indices=list(range(CONVERSATIONS)), path=scratch / f"{one.name}.safetensors")
        for turn in range(rounds):
            indices = [(turn * CONVERSATIONS + n) % len(workload.corpus) for n in range(CONVERSATIONS)]
            peak = _product_flops_per_s(device)
            for one, batching in turns:
                times.setdefault((one.name, batching), []).append(one.call("time", indices=indices, batching=batching))
            shares.append(100 * _useful_flops(workload, indices) / times["ours", "together"][-1] / peak)
    ours = times.pop(("ours", "together"))
    print(f"Draft step (K = {DEPTH}, {CONVERSATIONS} conversations, {rounds} rounds): ours takes {spread(ours)} s")
    for (name, batching), theirs in sorted(times.items(), key=lambda item: statistics.median(item[1])):
        print(f"  {spread(np.divide(theirs, ours))} times as fast as {name}, {batching}")
    found, expected = (load_file(scratch / f"{name}.safetensors") for name in ("ours", PEERS[0]))
    error = max(float((found[name] - grad).norm() / grad.norm()) for name, grad in expected.items())
    print(f"  largest relative difference from a gradient of {PEERS[0]}: {error:.1e}")
    print(f"  useful FLOP/s: {spread(shares, '.0f')} % of a large matrix product's")


def _useful_flops(workload: Workload, indices: list[int]) -> float:
    """Of the rows that the loss counts, and no others."""
    flops, total = Flops.of(workload.spec, frozen_head=False), 0.0
    for example in (workload.corpus[index] for index in indices):
        total += len(example.mask) * flops.per_token + example.mask.sum() * flops.per_label
        for depth, rows in enumerate(counted(example.mask, DEPTH)):
            total += flops.depth(depth, rows.sum(), (np.flatnonzero(rows) + 1).sum())
    return total


def _product_flops_per_s(device: str) -> float:
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(4))


def compare_memory(workload: Workload, scratch: Path) -> None:
    """Each figure is the first step of a fresh process."""
    device, chunk_rows = workload.session.world.device.type, workload.session.config.draft.chunk_rows
    lengths = [1024, 2048, 8192]
    case = made_up_case(scratch / "memory", workload.new_draft(), workload.session.embedding_and_head, lengths)

    def megabytes(name: str, length: int, depth: int = DEPTH) -> float:
        with contestant(name) as one:
            one.load(case, device, depth, chunk_rows)
            return one.call("memory", indices=[lengths.index(length)]) / 1e6

    short, ours, long = (megabytes("ours", length) for length in lengths)
    print(f"Extra peak memory at 2,048 tokens (draft.chunk_rows={chunk_rows}): ours is {ours:,.0f} MB")
    for name in PEERS:
        theirs = megabytes(name, 2048)
        print(f"  {ours / theirs:.2f} of the {theirs:,.0f} MB of {name}")
    shallow = megabytes("ours", 2048, depth=3)
    print(f"  8,192 tokens against 1,024: {long / short:.2f}; K = 7 against K = 3: {ours / shallow:.2f}")
