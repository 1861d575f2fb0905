"""The draft's weights for one micro-batch, with gradients that add up in fp32 over many small backward passes.

The parameters themselves get one gradient, at the end, which is what megatron-core's wrappers count on.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Matrix:
    value: Tensor
    grad: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        """[rows, in] -> [rows, out]."""
        return _Product.apply(inputs, self.value, self)

    def accumulate(self, output_grad: Tensor, inputs: Tensor) -> None:
        if self.grad is not None and self.grad.dtype == inputs.dtype:
            self.grad.addmm_(output_grad.T, inputs)
        elif self.grad is not None:
            self.grad.add_(output_grad.T @ inputs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, value: Tensor, matrix: Matrix) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.matrix = matrix
        return inputs @ value.T

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.matrix.accumulate(output_grad, *ctx.saved_tensors)
        return output_grad @ ctx.matrix.value if ctx.needs_input_grad[0] else None, None, None


class Weights:
    def __init__(self, module: nn.Module, eps: float) -> None:
        self._parameters = dict(module.named_parameters())
        self._eps = eps
        self._values: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            wide = torch.promote_types(parameter.dtype, torch.float32)
            value = parameter.detach() if parameter.ndim == 2 else parameter.detach().to(wide)
            if parameter.requires_grad and torch.is_grad_enabled():
                value.requires_grad_().grad_dtype = wide
                value.grad = torch.zeros_like(value, dtype=wide)
            self._values[name.removesuffix(".weight")] = value

    def __getitem__(self, name: str) -> Matrix:
        return Matrix(self._values[name], self._values[name].grad)

    def norm(self, name: str, states: Tensor) -> Tensor:
        return F.rms_norm(states, states.shape[-1:], self._values[name].to(states.dtype), self._eps)

    def attach(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward pass hands each parameter the gradient gathered here."""
        pairs = zip(self._parameters.values(), self._values.values(), strict=True)
        parameters, grads = zip(*((p, value.grad) for p, value in pairs if value.grad is not None), strict=True)
        return _HandOver.apply(loss, list(grads), *parameters)


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = vars(ctx).pop("grads")
        return None, None, *(grad.mul_(loss_grad) for grad in grads)
