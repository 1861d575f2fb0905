"""Chooses the fastest way to run a target that agrees with the model's own plain pass."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from megatron_ext.errors import one_line, require
from megatron_ext.monitoring.progress import progress
from megatron_ext.target import experts, fusion, linear_attention
from megatron_ext.target.decoding import choose_decoding
from megatron_ext.target.fusion import Fusion
from megatron_ext.target.model import Mode, Target, median_error, packing_limit, rounding_tolerance

logger = logging.getLogger(__name__)

_CHECK_LENGTHS = (5, 18, 1, 9)
_CHUNKED_CHECK_LENGTHS = (70, *_CHECK_LENGTHS)
"""The delta rule works in chunks of 64 tokens, and the check must carry a state from one to the next."""


def pass_error(target: Target, lengths: Sequence[int] = (131, 1, 300, 64)) -> tuple[float, float]:
    """Returns the error of `read` against the model's own unpacked pass, and the most that rounding explains.

    All ranks of a sharded target must call it.
    """
    comparison = _Comparison(target, lengths)
    return comparison.error(target.mode), comparison.tolerance


@progress("compiling and checking the target's pass")
def choose_mode(target: Target, kernels: str, own_attention: bool = False) -> None:
    """Sets `target.mode` and logs it. With `own_attention`, the model keeps the attention that it was loaded with.

    `kernels` is "triton", "torch", or "auto" for the first of those that passes its check.
    """
    may_use_fla = target.delta_rule_source is not None and kernels != "torch"
    comparison = _Comparison(target, _CHUNKED_CHECK_LENGTHS if may_use_fla else _CHECK_LENGTHS)
    require(
        comparison.expected.isfinite().all(),
        f"{target.name} gives hidden states that are not finite in {comparison.expected.dtype}. If that is float16, "
        "set target.dtype=bfloat16. Otherwise its weights are damaged: fetch it again.",
    )
    target.mode = Mode()
    has_our_attention = not own_attention and _takes_our_attention(target, comparison)
    fastest = cache(partial(_fastest_mode, target, comparison, has_our_attention))
    if kernels == "auto" and (fault := comparison.fault_of(partial(fastest, "triton"))):
        logger.warning("The target takes the torch path, because the fused one %s.", fault)
        kernels = "torch"
    mode = fastest("torch" if kernels == "torch" else "triton")
    error = comparison.error(mode)
    require(
        error <= comparison.tolerance,
        f"{target.name} is {error:.1e} away from its own plain pass when it reads {_describe(mode)}. "
        "Set draft.kernels=torch; or, if that is set, target.shard=false and target.attention=sdpa.",
    )
    logger.info("The target reads %s. Its error against the plain pass is %.0e.", _describe(mode), error)
    target.mode = mode
    if not target.can_rewind:  # A hybrid that can't decode is refused now, before a draft is trained for it.
        choose_decoding(target, longest=0)


def mode_on_trust(target: Target, kernels: str) -> Mode:
    """Returns the mode that a model built as Llama is would get. It runs nothing, so it works on the meta device."""
    candidates = _candidates(target, uses_fla=False) if kernels == "triton" else []
    return Mode(kernels, tuple(forms[0] for forms in candidates), math.inf)


def _fastest_mode(target: Target, comparison: "_Comparison", has_our_attention: bool, kernels: str) -> Mode:
    mode = target.mode = Mode()
    if kernels == "triton":
        uses_fla = target.delta_rule_source is not None and _takes_fla(target, comparison)
        fusions = fusion.proven(_candidates(target, uses_fla), lambda: target.run(comparison.tokens[None]))
        mode = Mode(fusions=fusions, uses_fla=uses_fla)
    mode = target.mode = replace(mode, attention=kernels if has_our_attention else None)
    # Only our attention and flash attention pack without a length-squared mask. A CPU has no launches to save, and
    # small calls fit its caches better.
    is_linear = mode.attention or "flash" in target.decoder.config._attn_implementation
    if target.sharded or (is_linear and (target.device.type != "cpu" or kernels == "triton")):
        return replace(mode, packed_tokens=_packed_tokens(target))
    return mode


def _candidates(target: Target, uses_fla: bool) -> list[list[Fusion]]:
    gated_norms = linear_attention.gated_norm_candidates(target.decoder) if uses_fla else []
    return [*fusion.candidates(target.decoder), *experts.candidates(target.decoder), *gated_norms]


def _takes_fla(target: Target, comparison: "_Comparison") -> bool:
    if fault := comparison.fault_of(lambda: Mode(uses_fla=True)):
        logger.warning("%s runs its linear attention in torch, slowly: flash-linear-attention %s.", target.name, fault)
    return not fault


class _Comparison:
    """Test conversations, and the final states that the model's own code gives for each one alone."""

    def __init__(self, target: Target, lengths: Sequence[int]) -> None:
        self._target, self._lengths = target, lengths
        tokens = torch.randint(len(target.embedding), (sum(lengths),), generator=torch.Generator().manual_seed(0))
        self.tokens = tokens.to(target.device)
        self.expected = self._read(Mode())
        self.tolerance = rounding_tolerance(target)
        self._errors = {Mode(): 0.0}

    def error(self, mode: Mode) -> float:
        if mode not in self._errors:
            self._errors[mode] = median_error(self._read(mode), self.expected)
        return self._errors[mode]

    def fault_of(self, make_mode: Callable[[], Mode]) -> str | None:
        """Returns what is wrong with a mode that runs Triton kernels, as the end of a sentence, or None."""
        try:
            error = self.error(make_mode())
        except Exception as failure:  # Triton fails in many ways: no C compiler, an old card, too little shared memory.
            return f"failed with {type(failure).__name__}: {one_line(failure)}"
        return None if error <= self.tolerance else f"is {error:.1e} away from the plain pass"

    def _read(self, mode: Mode) -> Tensor:
        chosen, self._target.mode = self._target.mode, mode
        try:
            return self._target.read(self.tokens, self._lengths).final
        finally:
            self._target.mode = chosen


def _takes_our_attention(target: Target, comparison: _Comparison) -> bool:
    problem = "its code doesn't allow replacing it"
    if target.size.takes_our_attention:
        try:
            error = comparison.error(Mode("torch"))
        # The model's code does more with a mask than pass it on.
        except (TypeError, AttributeError, NotImplementedError) as failure:
            problem = one_line(failure)
        else:
            if error <= comparison.tolerance:
                return True
            problem = f"ours is {error:.1e} away from it"
    logger.warning("%s keeps its own attention (%s), whose memory may grow as length squared.", target.name, problem)
    return False


def _packed_tokens(target: Target) -> float:
    # Any other recurrent state leaks into the next conversation, perhaps too faintly for a check in bf16 to see.
    resets_its_states = target.can_rewind or target.delta_rule_source is not None
    apart, limit = resets_its_states and target.keeps_conversations_apart(), packing_limit(target.decoder.config)
    if not target.sharded:
        return limit if apart else 0
    # The ranks stay synchronised only if each makes one call for each micro-batch.
    require(apart, f"{target.name} lets packed conversations see each other. Set target.shard=false.")
    return math.inf


def _describe(mode: Mode) -> str:
    packing = "packed conversations" if mode.packed_tokens else "one conversation at a time"
    attention = f"our {mode.attention} attention" if mode.attention else "its own attention"
    attention += ", flash-linear-attention" if mode.uses_fla else ""
    fused = ", ".join(f"{kind} x {count}" for kind, count in Counter(part.kind for part in mode.fusions).items())
    return f"{packing}, with {attention} and " + (f"these fused: {fused}" if fused else "nothing fused")
