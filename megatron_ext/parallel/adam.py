"""Precision-aware AdamW in plain torch, for where Transformer Engine is not installed.

It keeps the contract of TE 2.21's FusedAdam, as far as megatron-core uses it: the gradient is on `decoupled_grad`,
the step count is the group's and counts even for an empty one, the fp32 master is `state["master_param"]`, and the
update is worked out in fp32 from moments that are rounded only when stored.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from megatron_ext.monitoring.statistics import local
from megatron_ext.parallel import mcore


class PrecisionAwareAdam(torch.optim.Optimizer):
    """AdamW in plain torch, with the contract of Transformer Engine's FusedAdam."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
    ) -> None:
        if not adam_w_mode or capturable or store_param_remainders or master_weight_dtype != torch.float32:
            raise ValueError("Only AdamW with whole fp32 masters and no CUDA graph works without Transformer Engine.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.master_weights, self.use_decoupled_grad = master_weights, use_decoupled_grad
        self._moment_dtypes = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}

    def initialize_state(self, param: Tensor, store_param_remainders: bool) -> None:
        state = self.state[param]
        state.update({name: torch.zeros_like(local(param), dtype=dtype) for name, dtype in self._moment_dtypes.items()})
        if self.master_weights:
            state["master_param"] = local(param).to(torch.float32, copy=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                setattr(param, self._grad_name, None)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if not self.state[param]:
                    self.initialize_state(param, False)
                if (grad := getattr(param, self._grad_name, None)) is not None:
                    self._update(local(param), local(grad).float(), self.state[param], group)

    @property
    def _grad_name(self) -> str:
        return "decoupled_grad" if self.use_decoupled_grad else "grad"

    def _update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        (beta1, beta2), step, lr = group["betas"], group["step"], group["lr"]
        mean = state["exp_avg"].float().lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].float().mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        master = state.get("master_param", param).float().mul_(1 - lr * group["weight_decay"])
        spread = square.sqrt().div_((1 - beta2**step) ** 0.5).add_(group["eps"])
        param.copy_(master.addcdiv_(mean, spread, value=-lr / (1 - beta1**step)))
        state["exp_avg"].copy_(mean)
        state["exp_avg_sq"].copy_(square)


@contextmanager
def in_place_of_fused_adam() -> Iterator[None]:
    """Makes megatron-core find our Adam wherever it looks for TE's, within the block. It has no option for that."""
    with ExitStack() as stack:
        name = "transformer_engine.pytorch.optimizers"
        sys.modules[name] = SimpleNamespace(FusedAdam=PrecisionAwareAdam)  # type: ignore[assignment]
        stack.callback(sys.modules.pop, name)
        stack.enter_context(patch.multiple(mcore.optimizer, Adam=PrecisionAwareAdam, USING_PYTORCH_OPTIMIZER=False))
        stack.enter_context(patch.multiple(mcore.distrib_optimizer, Adam=PrecisionAwareAdam))
        for module in (mcore.optimizer, mcore.optimizer_config):
            stack.enter_context(patch.multiple(module, is_te_min_version=lambda *_: False))
        yield
