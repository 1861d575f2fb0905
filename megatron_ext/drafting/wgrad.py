"""The draft's weights for one micro-batch, with gradients that add up in fp32 over many small backward passes.

The parameters themselves get one gradient, at the end, which is what megatron-core's wrappers count on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.kernels.paths import Kernels


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, and the buffer that its gradients are added to, if it is trained."""

    value: Tensor
    grad: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        """Multiplies inputs of [rows, in] by the matrix, and returns [rows, out]."""
        return _Product.apply(inputs, self.value, self)

    def __getitem__(self, index: int | slice | tuple[slice, slice]) -> "Matrix":
        """Returns a view of some rows and columns, or of one matrix in a stack."""
        return Matrix(self.value[index], None if self.grad is None else self.grad[index])

    def backward(self, inputs: Tensor, output_grad: Tensor, scales: Tensor) -> Tensor:
        """Adds to the gradient buffer and returns the gradient of `inputs`, with each row multiplied by its scale.

        The scales stay in fp32, and are applied to the narrow side of each product. A head's wide `output_grad` then
        needs no extra pass, and no loss weight is rounded to zero in fp16.
        """
        if self.grad is not None:
            self.accumulate(output_grad, torch.mul(inputs, scales[:, None], out=torch.empty_like(inputs)))
        return (output_grad @ self.value).mul_(scales[:, None])

    def accumulate(self, output_grad: Tensor, inputs: Tensor) -> None:
        """Adds `output_grad.T @ inputs` to the buffer. The product is never rounded to the operands' 16 bits."""
        if self.grad is None:
            return
        if self.grad.dtype == inputs.dtype:
            self.grad.addmm_(output_grad.T, inputs)
        elif self.grad.is_cpu:  # A CPU has no product of mixed types.
            with _exact_for(inputs.dtype):
                self.grad.addmm_(output_grad.T.to(self.grad.dtype), inputs.to(self.grad.dtype))
        else:
            torch.addmm(self.grad, output_grad.T, inputs, out_dtype=self.grad.dtype, out=self.grad)


@contextmanager
def _exact_for(dtype: torch.dtype) -> Iterator[None]:
    """Lets a CPU use its faster bf16 product for fp32 operands that bf16 holds exactly."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if dtype == torch.bfloat16 else before
    try:
        yield
    finally:
        matmul.fp32_precision = before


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
    """A module's parameters by name, without the `.weight` suffix, detached from autograd until `attach`."""

    def __init__(self, module: nn.Module, eps: float, kernels: Kernels, norm_offset: int = 0) -> None:
        """A norm multiplies by `norm_offset + weight`."""
        self._parameters = {name.removesuffix(".weight"): weight for name, weight in module.named_parameters()}
        self._eps, self._kernels, self._norm_offset = eps, kernels, norm_offset
        self._trained = [name for name, p in self._parameters.items() if p.requires_grad and torch.is_grad_enabled()]
        self._own: dict[str, Matrix] = {}

    def __getitem__(self, name: str) -> Matrix:
        if name not in self._own:
            self._own[name] = _with_buffer(self._parameters[name].detach(), name in self._trained)
        return self._own[name]

    def stacked(self, *names: str) -> Matrix:
        """Stacks matrices that read the same input, for fewer and larger products. Call it before any is used."""
        assert not self._own.keys() & names
        parts = [self._parameters[name].detach() for name in names]
        whole, start = _with_buffer(torch.cat(parts), any(name in self._trained for name in names)), 0
        for name, part in zip(names, parts, strict=True):
            self._own[name] = whole[start : start + len(part)]
            start += len(part)
        return whole

    def norm(self, name: str, states: Tensor) -> Tensor:
        return self._kernels.rms_norm(states, self._gain(name), self._eps)

    def add_norm(self, name: str, states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the norm of `states + residual`, and that sum."""
        return self._kernels.add_rms_norm(states, residual, self._gain(name), self._eps)

    def _gain(self, name: str) -> Tensor:
        return self[name].value + self._norm_offset if self._norm_offset else self[name].value

    def attach(self, loss: Tensor) -> Tensor:
        """Returns the same loss, whose backward pass gives each parameter its accumulated gradient, still in fp32."""
        parameters = [self._parameters[name] for name in self._trained]
        for parameter in parameters:
            parameter.grad_dtype = None  # Otherwise autograd would round the gradient to the parameter's dtype.
        return hand_over(loss, parameters, [self[name].grad for name in self._trained])


def hand_over(loss: Tensor, tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Tensor:
    """Returns the same loss, whose backward pass gives each of `tensors` its precomputed gradient."""
    return _HandOver.apply(loss, grads, *tensors)


def _with_buffer(value: Tensor, trained: bool) -> Matrix:
    """Adds a gradient buffer. A norm's weight is cast to fp32, so that autograd sums its gradient in fp32 too."""
    wide = torch.promote_types(value.dtype, torch.float32)
    value = value if value.ndim >= 2 else value.to(wide)
    if trained:
        value.requires_grad_().grad_dtype = wide
        value.grad = torch.zeros_like(value, dtype=wide)
    return Matrix(value, value.grad)


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = vars(ctx).pop("grads")
        return None, None, *(grad.mul_(loss_grad) for grad in grads)
