"""Lists every allowed layout, and runs the preflight checks over them."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

from megatron_ext.errors import UserError
from megatron_ext.gpu_report.part import Journal
from megatron_ext.gpu_report.summary import OUT_OF_TIME
from megatron_ext.parallel.config import SHARDINGS, OptimizerConfig, ParallelConfig, PrecisionConfig, require_compatible
from megatron_ext.parallel.layouts import Layout
from megatron_ext.parallel.world import World, join_world
from megatron_ext.preflight.checks import Finding, run_checks
from megatron_ext.preflight.reference import reference_run
from megatron_ext.preflight.tiny_run import Outcome, TinyRun
from megatron_ext.slurm.environment import Placement


def _allowed() -> Iterator[tuple[str, Layout]]:
    parallels = {name: ParallelConfig(name) for name in ("ddp", "distributed_optimizer")}
    parallels |= {f"fsdp_{sharding}": ParallelConfig("fsdp", sharding) for sharding in SHARDINGS}
    precisions = ["fp32", "bf16", "bf16_precision_aware", "fp16"]
    for parallel, precision, optimizer in itertools.product(parallels, precisions, ["adamw", "muon"]):
        parts = parallels[parallel], PrecisionConfig(precision), OptimizerConfig(optimizer)
        try:
            require_compatible(*parts[:2])
        except UserError:
            continue
        yield f"{parallel}-{precision}-{optimizer}", Layout(*parts)


def _variants() -> Iterator[tuple[str, Layout]]:
    bf16_moments, adamw = PrecisionConfig("bf16_precision_aware", "bf16", "bf16"), OptimizerConfig("adamw")
    for name in ("distributed_optimizer", "fsdp"):
        yield f"{name}-bf16_moments", Layout(ParallelConfig(name), bf16_moments, adamw)
    wrappers = [("ddp", "no_shard"), ("distributed_optimizer", "optim"), *itertools.product(["fsdp"], SHARDINGS)]
    for (name, sharding), frozen in itertools.product(wrappers, ["", "-frozen_head"]):
        parallel = ParallelConfig(name, sharding, overlap=False)
        yield f"{name}_{sharding}-no_overlap{frozen}", Layout(parallel, PrecisionConfig("fp32"), adamw)


LAYOUTS = dict([*_allowed(), *_variants()])
# A run of another method is named LAYOUT+METHOD.
BLOCK_LAYOUTS = [f"{name}+{method}" for method in ("dspark", "dflash2") for name in LAYOUTS]
BLOCK_LAYOUTS += ["ddp-fp16-adamw+dflash", "fsdp-bf16_moments+dflash"]
MTP_LAYOUTS = [f"{name}+mtp" for name in LAYOUTS if "frozen_head" not in name]
_references: dict[str, Outcome] = {}


def tiny_run_for(world: World, name: str, folder: Path) -> TinyRun:
    """Returns the tiny run for this layout, with seven conversations a step on any number of ranks."""
    layout, _, method = name.partition("+")
    return TinyRun(LAYOUTS[layout], world, Path(mkdtemp(dir=folder)), 7, "frozen_head" in name, method or "eagle3")


def reference_for(tiny: TinyRun) -> Outcome:
    """Returns the cached `reference_run` of a tiny run. It uses no parallel layout, so many layouts share one."""
    key = repr((tiny.layout.precision, tiny.layout.optimizer, tiny.draft, tiny.world.size, tiny.world.device))
    if key not in _references:
        _references[key] = reference_run(tiny)
    return _references[key]


def check_layout(world: World, name: str, folder: Path) -> list[Finding]:
    shared = world.by_leader(lambda _: Path(mkdtemp(dir=folder)))
    tiny = tiny_run_for(world, name, folder)
    return list(run_checks(tiny, shared, exact=world.device.type == "cpu", reference=reference_for))


def check_layouts(world: World, names: Sequence[str], folder: Path) -> dict[str, list[Finding]]:
    return {name: check_layout(world, name, folder) for name in names}


def check_fused_adam(world: World, folder: Path) -> None:
    """Checks that the precision-aware mode uses Transformer Engine's optimizer, when that is installed."""
    updater = str(tiny_run_for(world, "fsdp-bf16_moments", folder).trainer().updater)
    if "FusedAdam from transformer_engine" not in updater:
        raise AssertionError(f"The updater is {updater}.")


def run_layouts(journal: Journal) -> None:
    logging.getLogger("megatron_ext").setLevel(logging.WARNING)
    with join_world(Placement(), ParallelConfig()) as world:
        if world.device.type == "cuda" and find_spec("transformer_engine"):
            with journal.step("FusedAdam"):
                check_fused_adam(world, journal.scratch)
        else:
            journal.skip("FusedAdam", "it needs a GPU and Transformer Engine")
        names = [*LAYOUTS, *BLOCK_LAYOUTS, *MTP_LAYOUTS]
        random.Random(0).shuffle(names)  # Shuffled, the first few layouts already differ widely.
        for name in names if world.device.type == "cuda" else names[:2]:
            if journal.seconds_left() < 20:
                journal.skip(name, OUT_OF_TIME)
                continue
            with journal.step(name) as result:
                findings = check_layout(world, name, journal.scratch)
                if failures := [str(finding) for finding in findings if not finding.passed]:
                    result.update(status="failed", findings=failures)
