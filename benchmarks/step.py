"""The draft's forward and backward pass, with the paper's objective: time, gradient and memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.arena import contestant, corpus_case, made_up_case
from benchmarks.gauges import spread
from benchmarks.workload import PLAIN_DRAFT, Workload
from megatron_ext.drafting.chain_plan import counted
from megatron_ext.eagle3.cost import Flops
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.gpu_report.cases import gradient_difference, seconds

_AS_PUBLISHED = ["draft.intermediate_size=null", "draft.chunk_rows=4096"]
SETTINGS = [*PLAIN_DRAFT, *_AS_PUBLISHED, "draft.vocab_size=8192"]
DSPARK = [*PLAIN_DRAFT, *_AS_PUBLISHED, "draft.method=dspark", "draft.vocab_size=null", "draft.freeze_head=true"]
DSPARK += ["draft.depth=7", "draft.layers=5"]
DEPTH, CONVERSATIONS = 7, 4


def compare_speed(workload: Workload, scratch: Path, peers: Sequence[str], rounds: int, tiny: bool) -> None:
    device = workload.session.world.device.type
    steps = [
        [(turn * CONVERSATIONS + n) % len(workload.corpus) for n in range(CONVERSATIONS)] for turn in range(rounds)
    ]
    size = 64 if tiny else 2048 if device == "cpu" else 8192
    shares = [
        100 * _useful_flops(workload, indices) / taken / _product_flops_per_s(device, size)
        for taken, indices in zip(
            in_turn(workload, corpus_case(scratch / "step", workload), peers, steps), steps, strict=True
        )
    ]
    print(f"  useful FLOP/s: {spread(shares, '.0f')} % of a large matrix product's")


def in_turn(workload: Workload, case: Path, peers: Sequence[str], steps: Sequence[list[int]]) -> Iterator[float]:
    """Every contestant and batching has a turn at each step's conversations. Yields our time, and prints at the end."""
    device, draft = workload.session.world.device.type, workload.session.config.draft
    with ExitStack() as stack:
        field = [stack.enter_context(contestant(name)) for name in ("ours", *peers)]
        turns = [
            (one, how) for one in field for how in one.load(case, device, DEPTH, draft.chunk_rows, workload.kernels)
        ]
        paths = [case / f"gradient-{number}.safetensors" for number in range(len(field))]
        for one, path in zip(field, paths, strict=True):  # This warms each up, too.
            one.call("gradient", indices=steps[0], path=path)
        times = np.zeros((len(turns), len(steps)))
        for turn, indices in enumerate(steps):
            times[:, turn] = [one.call("time", indices=indices, batching=batching) for one, batching in turns]
            yield times[0, turn]
    ours, sizes = times[0], f"K = {DEPTH}, {len(steps[0])} conversations, {len(steps)} rounds"
    print(f"The step of {draft.method} ({sizes}): ours takes {spread(ours)} s")
    for (one, batching), theirs in sorted(zip(turns[1:], times[1:], strict=True), key=lambda pair: np.median(pair[1])):
        print(f"  {spread(theirs / ours)} times as fast as {one.name}, {batching}")
    for name, path in zip(peers, paths[1:], strict=True):
        error = gradient_difference(load_file(paths[0]), load_file(path))
        print(f"  largest relative difference from a gradient of {name}: {error:.1e}")


def compare_dspark(workload: Workload, scratch: Path, peers: Sequence[str], rounds: int, tiny: bool) -> None:
    """Times DSpark at the corpus's lengths, with every answer token an anchor.

    Then measures one long conversation's memory.
    """
    lengths, frozen = (
        [*workload.corpus.lengths[:rounds].tolist(), 64 if tiny else 2048],
        workload.session.embedding_and_head,
    )
    case = made_up_case(scratch / "dspark", workload.new_draft(), frozen, lengths, "dspark")
    list(in_turn(workload, case, peers, [[index] for index in range(len(lengths) - 1)]))
    _compare_peaks(partial(_megabytes, workload, case, index=len(lengths) - 1), workload, peers, lengths[-1])


def _useful_flops(workload: Workload, indices: list[int]) -> float:
    """Returns the FLOPs of the rows that the loss counts, and of no others."""
    flops, total = Flops.of(cast(Eagle3Spec, workload.spec), frozen_head=False), 0.0
    for example in (workload.corpus[index] for index in indices):
        total += len(example.mask) * flops.per_token + example.mask.sum() * flops.per_label
        for depth, rows in enumerate(counted(example.mask, DEPTH)):
            total += flops.depth(depth, int(rows.sum()), int((np.flatnonzero(rows) + 1).sum()))
    return total


def _product_flops_per_s(device: str, size: int) -> float:
    matrix = torch.randn(size, size, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(4))


def compare_memory(workload: Workload, scratch: Path, peers: Sequence[str], tiny: bool) -> None:
    lengths = short, usual, long = [32, 64, 256] if tiny else [1024, 2048, 8192]
    case = made_up_case(scratch / "memory", workload.new_draft(), workload.session.embedding_and_head, lengths)
    megabytes = partial(_megabytes, workload, case)
    ours = _compare_peaks(partial(megabytes, index=1), workload, peers, usual)
    by_length, by_depth = megabytes("ours", 2) / megabytes("ours", 0), ours / megabytes("ours", 1, depth=3)
    print(f"  {long:,} tokens against {short:,}: {by_length:.2f}; K = 7 against K = 3: {by_depth:.2f}")


def _compare_peaks(megabytes: Callable[[str], float], workload: Workload, peers: Sequence[str], tokens: int) -> float:
    ours, rows = megabytes("ours"), workload.session.config.draft.chunk_rows
    print(f"Extra peak memory at {tokens:,} tokens (draft.chunk_rows={rows}): ours is {ours:,.0f} MB")
    for name in peers:
        theirs = megabytes(name)
        print(f"  {ours / theirs:.2f} of the {theirs:,.0f} MB of {name}")
    return ours


def _megabytes(workload: Workload, case: Path, name: str, index: int, depth: int = DEPTH) -> float:
    """Returns the memory of the first step of a fresh process."""
    session = workload.session
    with contestant(name) as one:
        one.load(case, session.world.device.type, depth, session.config.draft.chunk_rows, workload.kernels)
        return one.call("memory", indices=[index]) / 1e6
