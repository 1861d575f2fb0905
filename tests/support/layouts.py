"""Every layout that is allowed, and the preflight checks over them."""

import itertools
from pathlib import Path
from tempfile import mkdtemp

from megatron_ext.errors import UserError
from megatron_ext.parallel.config import SHARDINGS, OptimizerConfig, ParallelConfig, PrecisionConfig, require_compatible
from megatron_ext.parallel.layouts import Layout
from megatron_ext.preflight.checks import run_checks
from megatron_ext.preflight.tiny_run import TinyRun


def _allowed():
    parallels = {name: ParallelConfig(name) for name in ("ddp", "distributed_optimizer")}
    parallels |= {f"fsdp_{sharding}": ParallelConfig("fsdp", sharding) for sharding in SHARDINGS}
    precisions = ["fp32", "bf16", "bf16_precision_aware", "fp16"]
    for parallel, precision, optimizer in itertools.product(parallels, precisions, ["adamw", "muon"]):
        parts = parallels[parallel], PrecisionConfig(precision), OptimizerConfig(optimizer)
        try:
            require_compatible(*parts)
        except UserError:
            continue
        yield f"{parallel}-{precision}-{optimizer}", Layout(*parts)


def _variant(parallel, precision):
    return Layout(parallel, precision, OptimizerConfig())


BF16_MOMENTS = PrecisionConfig("bf16_precision_aware", "bf16", "bf16")
LAYOUTS = {
    **dict(_allowed()),
    "distributed_optimizer-bf16_moments": _variant(ParallelConfig("distributed_optimizer"), BF16_MOMENTS),
    "fsdp-bf16_moments": _variant(ParallelConfig("fsdp"), BF16_MOMENTS),
    **{
        f"{name}_{sharding}-no_overlap{frozen}": _variant(
            ParallelConfig(name, sharding, False), PrecisionConfig("fp32")
        )
        for name, sharding in [
            ("ddp", "no_shard"),
            ("distributed_optimizer", "optim"),
            *(("fsdp", s) for s in SHARDINGS),
        ]
        for frozen in ("", "-frozen_head")
    },
}


def tiny_run_for(world, name, folder):
    """Seven conversations a step, on any number of ranks."""
    return TinyRun(LAYOUTS[name], world, Path(mkdtemp(dir=folder)), 7, freeze_head="frozen_head" in name)


def check_layout(world, name, folder):
    shared = world.by_leader(lambda _: Path(mkdtemp(dir=folder)))
    return list(run_checks(tiny_run_for(world, name, folder), shared, exact=world.device.type == "cpu"))


def check_layouts(world, names, folder):
    return {name: check_layout(world, name, folder) for name in names}
