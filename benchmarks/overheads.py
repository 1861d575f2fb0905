"""What monitoring costs, and how close the dry run's memory estimate comes."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.gauges import extra_peak_bytes, spread
from benchmarks.workload import PLAIN_DRAFT
from megatron_ext import api
from megatron_ext.eagle3.spec import spec_for
from megatron_ext.features.checked import checksum
from megatron_ext.files import read_journal, write_text
from megatron_ext.gpu_report.cases import seconds
from megatron_ext.run.memory import estimate
from megatron_ext.target.files import TargetFiles

FRESH = multiprocessing.get_context("spawn")


def monitoring(device: str, tiny: bool) -> None:
    print("Parameter norm in bf16, as a multiple of the time of a loop of p.norm(2):")
    for count, size in [(3, 100)] if tiny else [(1, 100_000_000), (1200, 50_000)]:
        print(f"  {count:,} x {size:,} elements: {_norm_ratios(count, size, device)}")
    detector = api.StragglerDetector(device)

    def interval() -> None:
        for name in ("data", "target", "draft", "optimizer") * 1000:
            with detector.section(name, flops=1):
                pass
        detector.report()

    print(f"Straggler detector: {spread([1000 * seconds(interval, device) for _ in range(5)], '.0f')} us a micro-batch")


def _norm_ratios(count: int, size: int, device: str) -> str:
    tensors = [torch.rand(size, device=device).bfloat16() for _ in range(count)]

    def ratio() -> float:
        plain = seconds(lambda: torch.stack([tensor.norm(2) for tensor in tensors]).norm(2), device)
        return seconds(lambda: api.l2_norm(tensors), device) / plain

    return spread([ratio() for _ in range(6)][1:])


def in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, FRESH) as pool:
        return pool.submit(function, *arguments).result()


def memory_estimate(overrides: list[str], scratch: Path, tiny: bool) -> None:
    """Checks the estimate against two steps on full micro-batches, with live features and the paper's objective."""
    length = 32 if tiny else 1024
    write_text(scratch / "full.jsonl", f'{{"input_ids": {list(range(length))}, "loss_mask": {[1] * length}}}\n' * 2)
    run = [*overrides, f"data.train={scratch / 'full.jsonl'}", "data.eval=null", f"data.max_length={length}"]
    run += [
        f"train.micro_batch_tokens={length}",
        "train.global_batch_size=1",
        "train.exit_after_steps=2",
        "features.cache=never",
    ]
    for vocabulary, depth in [(64, 3)] if tiny else [(4096, 3), (32_000, 7)]:
        draft = [
            f"draft.vocab_size={vocabulary}",
            f"draft.depth={depth}",
            "draft.intermediate_size=512",
            "draft.anchor_fraction=1",
            *PLAIN_DRAFT,
        ]
        expected, found = in_a_fresh_process(_peak, [*run, *draft, f"output_dir={scratch / str(depth)}"])
        sizes = f"{expected / 1e9:.2f} GB estimated, {found / 1e9:.2f} GB measured"
        print(f"Dry run with vocabulary {vocabulary:,} and K = {depth}: {sizes}")


def _peak(overrides: list[str]) -> tuple[int, int]:
    import megatron_ext.parallel.updater  # noqa: F401  (What imports take is not part of the estimate.)

    config = api.load_config(overrides)
    files, device = TargetFiles(config.target), "cuda" if torch.cuda.is_available() else "cpu"
    expected = estimate(config, files, spec_for(files, config.draft), device, 1).peak
    return expected, extra_peak_bytes(lambda: api.train(config), device)


def loop_share(run: Path, features: Path) -> None:
    rows = list(read_journal(run / "metrics.jsonl"))
    ranks = [rank for row in rows for rank in row["ranks"]]
    outside, inside = (
        sum(r[k] for r in ranks for k in keys) for keys in (("data", "waiting"), ("target", "draft", "optimizer"))
    )
    print(f"Time in the loop outside target, draft and optimizer: {outside / (outside + inside):.1%}")
    shard = load_file(next(features.glob("*/shard-*")))
    per_token = min(seconds(lambda: checksum(shard.values()), "cpu") for _ in range(3)) / len(shard["top"])
    checking = per_token * sum(row["all_tokens"] for row in rows)
    print(f"Checksums of cached features, in the thread that reads ahead: {checking / (outside + inside):.2%} as long")
