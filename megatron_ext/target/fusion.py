"""Replaces a transformers model's norms, RoPE and SwiGLU with Triton kernels, where they compute the same.

Families use one name for different formulas. So a name only suggests candidates, and a trial on real inputs picks one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.kernels.fused_elementwise import rms_norm, rotate, swiglu

_ROPE = "apply_rotary_pos_emb"
_LARGE_SCALE = 32  # The trial also scales its input by this, to reach any clamp.


@dataclass(frozen=True)
class Fusion:
    """A function to call in place of `owner.name`."""

    kind: str
    owner: Any
    name: str
    function: Callable[..., Any]


@contextmanager
def applied(fusions: Sequence[Fusion]) -> Iterator[None]:
    """Applies the fusions within the block only, since RoPE is a global function that a family's models share."""
    displaced = [(fusion, vars(fusion.owner).get(fusion.name)) for fusion in fusions]
    for fusion in fusions:
        vars(fusion.owner)[fusion.name] = fusion.function
    try:
        yield
    finally:
        for fusion, original in displaced:
            if original is None:
                del vars(fusion.owner)[fusion.name]
            else:
                vars(fusion.owner)[fusion.name] = original


def candidates(decoder: nn.Module) -> Iterator[list[Fusion]]:
    """Yields the possible forms of each part of the model that looks fusable. Llama's form comes first."""
    for module in decoder.modules():
        parts = {name: type(child).__name__.lower() for name, child in module.named_children()}
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if type(module).__name__.endswith("RMSNorm") and eps and getattr(module, "weight", None) is not None:
            yield [Fusion("norm", module, "forward", partial(_norm, module, eps, offset)) for offset in (0.0, 1.0)]
        elif "down_proj" in parts and any("silu" in kind for kind in parts.values()):
            yield [Fusion("SwiGLU", module, "forward", partial(_mlp, module))]
    source = sys.modules[type(decoder).__module__]
    if hasattr(source, _ROPE):
        yield [Fusion("RoPE", source, _ROPE, partial(_rope, repeats)) for repeats in (2, 1)]


def proven(candidates: Iterable[list[Fusion]], run: Callable[[], object]) -> tuple[Fusion, ...]:
    """Returns the candidates that matched the model's own code at every call that `run` made."""
    trials = [_Trial(forms) for forms in candidates]
    with applied([replace(trial.forms[0], function=trial) for trial in trials]):
        run()
    return tuple(trial.forms[0] for trial in trials if trial.called and trial.forms)


class _Trial:
    """Returns what the model's own function returns, and drops each form whose result differs."""

    def __init__(self, forms: list[Fusion]) -> None:
        self.forms, self.called = forms, False
        self._own = getattr(forms[0].owner, forms[0].name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        self.forms = [form for form in self.forms if args and self._agrees(form, *args, **kwargs)]
        return self._own(*args, **kwargs)

    def _agrees(self, form: Fusion, states: Tensor, /, *args: Any, **kwargs: Any) -> bool:
        for scaled in (states, states * _LARGE_SCALE):
            try:
                found = form.function(scaled, *args, **kwargs)
            except (TypeError, ValueError, AttributeError):  # It takes other arguments, or has other parts.
                return False
            if not _close(found, self._own(scaled, *args, **kwargs)):
                return False
        return True


def _close(found: Any, expected: Any) -> bool:
    if isinstance(found, tuple):
        return isinstance(expected, tuple) and len(found) == len(expected) and all(map(_close, found, expected))
    if not isinstance(expected, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    rounding = max(2 * torch.finfo(found.dtype).eps, 1e-5)
    return bool((found.float() - expected.float()).norm() <= rounding * expected.float().norm())


def _norm(module: Any, eps: float, offset: float, states: Tensor) -> Tensor:
    return rms_norm(states, module.weight, eps, offset)


def gate_and_up(mlp: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(mlp, "gate_up_proj"):
        return mlp.gate_up_proj(states).chunk(2, -1)
    return mlp.gate_proj(states), mlp.up_proj(states)


def _mlp(module: Any, states: Tensor) -> Tensor:
    return module.down_proj(swiglu(*gate_and_up(module, states)))


def _rope(repeats: int, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Applies RoPE to [batch, heads, length, head_dim]. The tables, [batch, length, _], repeat each angle."""
    batch, _, length, _ = query.shape
    cos, sin = (table[..., : table.shape[-1] // repeats].expand(batch, -1, -1).flatten(0, 1) for table in (cos, sin))
    turned = (rotate(states.transpose(1, 2).flatten(0, 1), cos, sin) for states in (query, key))
    return tuple(states.unflatten(0, (batch, length)).transpose(1, 2) for states in turned)
