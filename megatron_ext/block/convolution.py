"""DFlash 2's short convolutions, which let each slot read the slots just before it in its block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.block.spec import BlockSpec


class GroupedConv(nn.Module):
    """Two causal convolutions along a block, one on a sublayer's input and one on its output.

    A slot's kernel is the sum of two parts. The base has a weight for each channel. The delta has one for each group of
    channels, and is a projection of the slot's input. Both convolutions start as the identity.
    """

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        size, groups = spec.conv_kernel_size, spec.hidden_size // spec.conv_group_size
        base = torch.zeros(2, size, spec.hidden_size)
        base[:, 0] = 1
        self.base_kernel = nn.Parameter(base)
        """[input or output, slots back, hidden]."""
        self.kernel_projection = nn.Linear(spec.hidden_size, 2 * size * groups, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, sublayer: Callable[[Tensor], Tensor], states: Tensor, slots: int) -> Tensor:
        """Runs the sublayer on `states`, [blocks x slots, hidden], between the two convolutions."""
        bases = self.base_kernel
        deltas = self.kernel_projection(states).view(len(states) // slots, slots, *bases.shape[:2], -1)
        (base_in, base_out), (delta_in, delta_out) = bases.unbind(0), deltas.unbind(2)
        return _convolve(sublayer(_convolve(states, base_in, delta_in)), base_out, delta_out)


def _convolve(states: Tensor, base: Tensor, delta: Tensor) -> Tensor:
    """`base` is [slots back, hidden], and `delta` is [blocks, slots, slots back, groups]."""
    blocks, slots, size, groups = delta.shape
    grouped = states.reshape(blocks, slots, groups, -1)
    return _Convolution.apply(grouped, base.view(size, groups, -1), delta[..., None]).view_as(states)


class _Convolution(torch.autograd.Function):
    """The convolution, which stores only its inputs. Autograd would also store every slot's whole kernel."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, base: Tensor, delta: Tensor) -> Tensor:
        ctx.save_for_backward(states, base, delta)
        output = (base[0] + delta[:, :, 0]).mul_(states)
        for back in range(1, len(base)):
            output[:, back:].addcmul_(base[back] + delta[:, back:, back], states[:, :-back])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states, base, delta = ctx.saved_tensors
        states_grad, base_grad, delta_grad = map(torch.zeros_like, (states, base, delta))
        for back in range(len(base)):
            earlier, later = slice(None, -back or None), slice(back, None)
            states_grad[:, earlier].addcmul_(base[back] + delta[:, later, back], grad[:, later])
            kernel_grad = states[:, earlier] * grad[:, later]
            base_grad[back] = kernel_grad.sum((0, 1))
            delta_grad[:, later, back] = kernel_grad.sum(-1, keepdim=True)
        return states_grad, base_grad, delta_grad
