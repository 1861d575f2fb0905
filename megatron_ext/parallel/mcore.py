"""Imports megatron-core, quietly, and readies it for the process group."""

import importlib
import logging
import math
import sys
import warnings

import torch.distributed as dist

from megatron_ext.errors import require
from megatron_ext.parallel import cpu_shim
from megatron_ext.parallel.world import World

logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "full scope is deprecated|MimoModelConfig is experimental")  # Neither is used here.
warnings.filterwarnings(
    "ignore", "`torch.distributed.(reduce_scatter|all_gather_into)_tensor`"
)  # megatron-core calls them.
with warnings.catch_warnings(action="ignore"):  # A dozen say that TE is absent. The engine logs that once.
    # megatron-core 0.21 gives up on Muon unless it finds this module, which emerging-optimizers 0.3 doesn't have.
    sys.modules.setdefault("emerging_optimizers.legacy_soap", importlib.import_module("emerging_optimizers.soap"))
    from megatron.core import optimizer, parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.optimizer import distrib_optimizer, layer_wise_optimizer, optimizer_config
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import TransformerConfig

__all__ = [
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "FullyShardedDataParallel",
    "OptimizerParamScheduler",
    "TransformerConfig",
    "distrib_optimizer",
    "layer_wise_optimizer",
    "optimizer",
    "optimizer_config",
]

HAS_TRANSFORMER_ENGINE = optimizer.Adam.__module__.startswith("transformer_engine")
_ready_for: dist.ProcessGroup | None = None


def prepare(world: World) -> None:
    global _ready_for
    require(
        world.device.type == "cuda" or optimizer.USING_PYTORCH_OPTIMIZER,
        "With Transformer Engine or Apex installed, megatron-core trains only on GPUs. Set parallel.device=cuda.",
    )
    if _ready_for is not dist.group.WORLD:
        if _ready_for is not None:  # An earlier run in this process, whose groups are gone.
            parallel_state.destroy_model_parallel()
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel(
                distributed_timeout_minutes=math.ceil(2 * world.watchdog.timeout_s / 60)
            )
        _ready_for = dist.group.WORLD
    if world.device.type == "cpu":
        cpu_shim.install()
