"""Builds megatron-core's wrapper, optimizer and schedule. Every flag that must agree with another is derived here."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from megatron_ext.parallel import mcore
from megatron_ext.parallel.adam import in_place_of_fused_adam
from megatron_ext.parallel.config import OptimizerConfig, ParallelConfig, PrecisionConfig
from megatron_ext.parallel.world import World

MIN_LOSS_SCALE = 1.0
_BUCKET_ELEMENTS = 40_000_000
_MOMENT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Layout:
    """The settings that together decide how megatron-core is set up."""

    parallel: ParallelConfig
    precision: PrecisionConfig
    optimizer: OptimizerConfig

    def dtype(self, device: torch.device) -> torch.dtype:
        return getattr(torch, self.precision.dtype_name(device.type))

    def muon_precision(self, device: torch.device) -> Literal["medium", "highest"]:
        """Returns the precision of Muon's Newton-Schulz steps.

        `medium` multiplies in bf16. A CPU uses it only if the draft computes in bf16 too.
        """
        return "medium" if device.type == "cuda" or self.dtype(device) == torch.bfloat16 else "highest"

    def __str__(self) -> str:
        sharding = f" ({self.parallel.sharding})" if self.parallel.name == "fsdp" else ""
        return f"{self.parallel.name}{sharding}, {self.precision.name}, {self.optimizer.name}"


class _Root(nn.Module):
    """Megatron-FSDP wants its units below a root, and every wrapper wants a `config` on that root."""

    def __init__(self, model: nn.Module, config: Any) -> None:
        super().__init__()
        self.model, self.config = model, config

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)


def _dtype_flags(dtype: torch.dtype) -> dict[str, Any]:
    return {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}


def wrap(model: nn.Module, layout: Layout, world: World) -> Any:
    parallel, fsdp = layout.parallel, layout.parallel.name == "fsdp"
    # A loss arrives already divided by the step's tokens, so gradients are summed over ranks and not averaged.
    # megatron-core requires these, and never reads them.
    sizes = {"num_layers": 1, "hidden_size": 1, "num_attention_heads": 1}
    if any(".experts." in name for name, _ in model.named_parameters()):
        # Megatron-FSDP recognises experts by that name, and needs these keys to build their mesh, which spans all
        # ranks.
        sizes |= {"num_moe_experts": 1, "moe_ffn_hidden_size": 1}
    config = mcore.TransformerConfig(calculate_per_token_loss=True, **sizes, **_dtype_flags(layout.dtype(world.device)))
    root = _Root(model, config)
    flags = {"grad_reduce_in_fp32": True, "use_distributed_optimizer": parallel.name != "ddp"}
    if fsdp:
        frozen = not all(parameter.requires_grad for parameter in model.parameters())
        settings = mcore.DistributedDataParallelConfig(
            use_megatron_fsdp=True,
            data_parallel_sharding_strategy=parallel.sharding,
            overlap_grad_reduce=parallel.overlap or frozen,
            megatron_fsdp_main_grads_dtype=torch.float32,
            # Without this, precision-aware FSDP has a gradient norm of 0 and silently doesn't train.
            megatron_fsdp_use_decoupled_grad=layout.precision.aware,
            gradient_reduce_div_fusion=False,
            **flags,
        )
        units = list(getattr(model, "fsdp_units", ())) or [type(model)]
        wrapped = mcore.FullyShardedDataParallel(config, settings, root, fsdp_unit_modules=units, device=world.device)
        # Until it has left this block once, the wrapper treats no micro-batch as a step's last.
        with wrapped.no_sync():
            return wrapped
    bucket = _BUCKET_ELEMENTS if parallel.overlap else None
    settings = mcore.DistributedDataParallelConfig(overlap_grad_reduce=parallel.overlap, bucket_size=bucket, **flags)
    return mcore.DistributedDataParallel(config, settings, root)


def build_optimizer(wrapped: Any, layout: Layout, device: torch.device) -> Any:
    """Builds AdamW over every parameter. `Muon` takes the matrices from it at each step."""
    config, precision = layout.optimizer, layout.precision
    with in_place_of_fused_adam() if precision.aware and not mcore.HAS_TRANSFORMER_ENGINE else nullcontext():
        settings = mcore.optimizer.OptimizerConfig(
            optimizer="adam",
            lr=config.lr,
            min_lr=config.lr * config.min_lr_ratio,
            decoupled_lr=config.head_lr,
            decoupled_min_lr=config.head_lr and config.head_lr * config.min_lr_ratio,
            adam_beta1=config.beta1,
            adam_beta2=config.beta2,
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            clip_grad=0.0,  # The updater clips, by the norm that it logs.
            use_distributed_optimizer=layout.parallel.name != "ddp",
            use_precision_aware_optimizer=precision.aware,
            exp_avg_dtype=_MOMENT_DTYPES[precision.exp_avg_dtype],
            exp_avg_sq_dtype=_MOMENT_DTYPES[precision.exp_avg_sq_dtype],
            store_param_remainders=False,
            initial_loss_scale=precision.initial_loss_scale,
            min_loss_scale=MIN_LOSS_SCALE,
            **_dtype_flags(layout.dtype(device)),
        )
        return mcore.optimizer.get_megatron_optimizer(settings, [wrapped])


def build_schedule(optimizer: Any, config: OptimizerConfig, total_steps: int) -> Any:
    warmup = int(config.warmup_fraction * total_steps)
    return mcore.OptimizerParamScheduler(
        optimizer,
        init_lr=min(config.lr, config.head_lr or config.lr) / (warmup + 1),  # A rate of 0 would waste the first step.
        max_lr=config.lr,
        min_lr=config.lr * config.min_lr_ratio,
        lr_warmup_steps=warmup,
        lr_decay_steps=total_steps,
        lr_decay_style=config.schedule,
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=total_steps,
        wd_incr_style="constant",
    )
