"""Settings for the layout, the precision and the optimizer, and the combinations that can't work."""

from dataclasses import dataclass

from megatron_ext.errors import require, require_at_least, require_at_most, require_choice, require_positive
from megatron_ext.sections import Section

SHARDINGS = ["no_shard", "optim", "optim_grads", "optim_grads_params"]
_FITS_FP32 = 1e30  # The limit leaves room for the factors that an optimizer multiplies a value by.


@dataclass
class ParallelConfig:
    """The `parallel` keys."""

    name: str = "ddp"
    sharding: str = "optim_grads_params"
    overlap: bool = True
    device: str = "auto"
    timeout_s: float = 1200.0

    def __post_init__(self) -> None:
        require_choice("parallel.name", self.name, ["ddp", "distributed_optimizer", "fsdp"])
        require_choice("parallel.sharding", self.sharding, SHARDINGS)
        require_choice("parallel.device", self.device, ["auto", "cpu", "cuda"])
        require_positive("parallel", self, "timeout_s")
        require_at_most(10**9, "parallel", self, "timeout_s")  # Clocks count nanoseconds in 64 bits.


@dataclass
class PrecisionConfig:
    """The `precision` keys."""

    name: str = "auto"
    exp_avg_dtype: str = "fp32"
    exp_avg_sq_dtype: str = "fp32"
    initial_loss_scale: float = 65536.0

    def __post_init__(self) -> None:
        require_choice("precision.name", self.name, ["auto", "fp32", "bf16", "bf16_precision_aware", "fp16"])
        require_at_least(1, "precision", self, "initial_loss_scale")
        require_at_most(_FITS_FP32, "precision", self, "initial_loss_scale")
        for key in ("exp_avg_dtype", "exp_avg_sq_dtype"):
            require_choice(f"precision.{key}", getattr(self, key), ["fp32", "bf16"])
            require(
                getattr(self, key) == "fp32" or self.aware, f"precision.{key} needs precision=bf16_precision_aware."
            )

    @property
    def aware(self) -> bool:
        return self.name == "bf16_precision_aware"

    def dtype_name(self, device_type: str) -> str:
        """Returns the name of the torch dtype that the model computes in."""
        name = self.name if self.name != "auto" else "bf16" if device_type == "cuda" else "fp32"
        return {"fp32": "float32", "fp16": "float16"}.get(name, "bfloat16")


@dataclass
class OptimizerConfig(Section):
    """The `optimizer` keys."""

    name: str = "muon"
    lr: float = 1e-4
    head_lr: float | None = None
    schedule: str = "linear"
    warmup_fraction: float = 0.02
    min_lr_ratio: float = 0.02
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_grad: float | None = 1.0
    muon_momentum: float = 0.95
    muon_steps: int = 5
    muon_balance: float = 0.5

    def __post_init__(self) -> None:
        require_choice("optimizer.name", self.name, ["adamw", "muon"])
        require_choice("optimizer.schedule", self.schedule, ["cosine", "linear", "constant"])
        require_positive("optimizer", self, "lr", "head_lr", "eps", "clip_grad", "muon_steps")
        require_at_least(0, "optimizer", self, "weight_decay")
        require_at_most(_FITS_FP32, "optimizer", self, "lr", "head_lr", "eps")
        require_at_most(10**6, "optimizer", self, "weight_decay")
        require_at_most(100, "optimizer", self, "muon_steps")
        for key in ("warmup_fraction", "beta1", "beta2", "muon_momentum"):
            require(0 <= getattr(self, key) < 1, f"optimizer.{key}={getattr(self, key)} must be in [0, 1).")
        for key in ("min_lr_ratio", "muon_balance"):
            require(0 <= getattr(self, key) <= 1, f"optimizer.{key}={getattr(self, key)} must be in [0, 1].")


def require_compatible(parallel: ParallelConfig, precision: PrecisionConfig) -> None:
    require(
        not (precision.aware and parallel.name == "ddp"),
        "precision=bf16_precision_aware needs sharded masters. Add parallel=distributed_optimizer or parallel=fsdp.",
    )
    require(
        not (precision.name == "fp16" and parallel.name == "fsdp"),
        "Megatron-FSDP can't unscale fp16 gradients. Use precision=bf16 or parallel=distributed_optimizer.",
    )
