"""Imports megatron-core, quietly, and readies it for the process group."""

import importlib
import importlib.util
import logging
import math
import sys
import warnings

import torch
import torch.distributed as dist

from megatron_ext.errors import one_line, require
from megatron_ext.parallel import cpu_shim
from megatron_ext.parallel.world import World, connect, connecting

logger = logging.getLogger(__name__)


def _transformer_engine_fault() -> str | None:
    """Returns why an installed Transformer Engine can't be imported. megatron-core would ignore it, or crash."""
    if importlib.util.find_spec("transformer_engine") is None:
        return None
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # A missing library is an OSError, and a build for another torch any of several kinds.
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
        return f"{type(error).__name__}: {one_line(error)}"
    return None


logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "full scope is deprecated|MimoModelConfig is experimental")  # Neither is used here.
# megatron-core calls these two.
warnings.filterwarnings("ignore", "`torch.distributed.(reduce_scatter|all_gather_into)_tensor`")
with warnings.catch_warnings(action="ignore"):  # A dozen warnings say that TE is absent. The updater logs that once.
    TRANSFORMER_ENGINE_FAULT = _transformer_engine_fault()
    from megatron.core import optimizer, parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.optimizer import distrib_optimizer, optimizer_config
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import TransformerConfig

__all__ = [
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "FullyShardedDataParallel",
    "OptimizerParamScheduler",
    "TransformerConfig",
    "distrib_optimizer",
    "optimizer",
    "optimizer_config",
]

HAS_TRANSFORMER_ENGINE = optimizer.Adam.__module__.startswith("transformer_engine")
TRANSFORMER_ENGINE_ABSENCE = "installed but broken" if TRANSFORMER_ENGINE_FAULT else "not installed"
_ready_for: dist.ProcessGroup | None = None


def prepare(world: World) -> None:
    global _ready_for
    require(
        world.device.type == "cuda" or optimizer.USING_PYTORCH_OPTIMIZER,
        "With Transformer Engine or Apex installed, megatron-core trains only on GPUs. Set parallel.device=cuda.",
    )
    if TRANSFORMER_ENGINE_FAULT:
        logger.warning(
            "Transformer Engine is installed but can't be imported (%s), so this run does without it. Build it against "
            "this torch: pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps "
            "transformer-engine-torch",
            TRANSFORMER_ENGINE_FAULT,
        )
    if world.device.type == "cuda":  # NCCL can't use memory that torch has cached, and generation leaves much of it.
        torch.cuda.empty_cache()
    if _ready_for is not dist.group.WORLD:
        if _ready_for is not None:  # An earlier run in this process, whose groups are gone.
            parallel_state.destroy_model_parallel()
        if not parallel_state.is_initialized():
            world.gather(None)  # The timeout starts only once all ranks are here.
            with connecting(world.size, world.watchdog.timeout_s):
                parallel_state.initialize_model_parallel(
                    distributed_timeout_minutes=math.ceil(2 * world.watchdog.timeout_s / 60)
                )
                gradients_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
                connect(gradients_group, world.device)
        _ready_for = dist.group.WORLD
    cpu_shim.remove()  # An earlier run in this process may have been on a CPU.
    if world.device.type == "cpu":
        cpu_shim.install()
