"""Builds a `Target`, and chooses the fastest way to run it that agrees with the model's own plain pass."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.distributed import DistributedConfig

from megatron_ext.data.chat.images import ImageFormat
from megatron_ext.errors import UserError, one_line, require
from megatron_ext.target import fusion
from megatron_ext.target.decoding import TargetDecoder
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, head_of, load_model
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.lora_merging import merge_adapter
from megatron_ext.target.model import Mode, Target, packing_limit
from megatron_ext.target.unasked import nothing_unasked
from megatron_ext.target.vision import Vision

logger = logging.getLogger(__name__)

_CHECK_LENGTHS = (5, 18, 1, 9)


def load_target(
    files: TargetFiles,
    frozen: EmbeddingAndHead,
    taps: Sequence[int],
    shards: int = 1,
    kernels: str = "torch",
    images: ImageFormat | None = None,
) -> Target:
    """With several `shards`, each rank loads its part alone. `kernels` is "triton" or "torch".

    With `images`, the model has its vision tower, which some families' class for text leaves out.
    """
    embedding, sharded = frozen.embedding, shards > 1
    placement = {"distributed_config": DistributedConfig(fsdp_size=shards)} if sharded else {}
    require(
        not (images and sharded),
        "A sharded target can't read images, as its ranks would run the vision tower unequally often. Set "
        "target.shard=false, or engine.python with engine.tensor_parallel.",
    )
    kind = AutoModelForImageTextToText if images and not hasattr(files.model_config, "auto_map") else None
    model = load_model(
        files, files.model_config, embedding.dtype, kind, **placement or {"device_map": embedding.device}
    )
    if files.adapter:
        with files.loading("adapter"):
            merge_adapter(model, files)
    if not sharded:  # One copy of the two biggest matrices is enough.
        model.get_input_embeddings().weight = embedding
        model.get_output_embeddings().weight = frozen.head.weight
    target = Target(model, frozen, taps, sharded)
    target.vision = Vision(model, images) if images else None
    with nothing_unasked(files.settings.attention):  # A quantiser may fetch its kernels in the first pass.
        choose_mode(target, kernels, own_attention=files.settings.attention is not None)
    return target


def random_target(config: Any, device: torch.device, dtype: torch.dtype, taps: Sequence[int], kernels: str) -> Target:
    """A target with random weights, for measuring. On the meta device it is taken on trust to be built as Llama is."""
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    target = Target(model, EmbeddingAndHead(model.get_input_embeddings().weight, head_of(model)), taps)
    if device.type == "meta":
        fusions = tuple(forms[0] for forms in fusion.candidates(target.decoder) if kernels == "triton")
        target.mode = Mode(kernels, fusions, math.inf)
    else:
        choose_mode(target, kernels)
    return target


def pass_error(target: Target, lengths: Sequence[int] = (131, 1, 300, 64)) -> tuple[float, float]:
    """How far `read` is from the model's own pass over one conversation at a time, and the most that rounding explains.

    All ranks of a sharded target must call it.
    """
    comparison = _Comparison(target, lengths)
    return comparison.error(target.mode), comparison.tolerance


def choose_mode(target: Target, kernels: str, own_attention: bool = False) -> None:
    """Sets `target.mode` and logs it. With `own_attention`, the model keeps the attention that it was loaded with."""
    comparison, config = _Comparison(target, _CHECK_LENGTHS), target.decoder.config
    require(
        comparison.expected.isfinite().all(),
        f"{target.name} gives hidden states that are not finite in {comparison.expected.dtype}. If that is float16, "
        "set target.dtype=bfloat16. Otherwise its weights are damaged: fetch it again.",
    )
    mode = target.mode = Mode()
    if kernels == "triton":
        mode = Mode(fusions=fusion.proven(target.decoder, lambda: target.run(comparison.tokens[None])))
    if not own_attention and _takes_our_attention(target, comparison):
        mode = replace(mode, attention=kernels)
    # Only those two pack with no length-squared mask. A CPU has no launches to save, and its caches like small calls.
    linear = mode.attention or "flash" in config._attn_implementation
    if target.sharded or (linear and (target.device.type != "cpu" or kernels == "triton")):
        target.mode = mode
        mode = replace(mode, packed_tokens=_packed_tokens(target))
    error = comparison.error(mode)
    require(
        error <= comparison.tolerance,
        f"{target.name} is {error:.1e} away from its own plain pass when it reads {_describe(mode)}. "
        "Set draft.kernels=torch; or, if that is set, target.shard=false and target.attention=sdpa.",
    )
    logger.info("The target reads %s. Its error against the plain pass is %.0e.", _describe(mode), error)
    target.mode = mode
    if not target.can_rewind:
        _require_decodes(target, comparison)


class _Comparison:
    """Some conversations, and the final states that the model's own code gives for each alone."""

    def __init__(self, target: Target, lengths: Sequence[int]) -> None:
        self._target, self._lengths = target, lengths
        tokens = torch.randint(len(target.embedding), (sum(lengths),), generator=torch.Generator().manual_seed(0))
        self.tokens = tokens.to(target.device)
        self.expected = self._read(Mode())
        self.tolerance = math.sqrt(torch.finfo(self.expected.dtype).eps)
        self._errors = {Mode(): 0.0}

    def error(self, mode: Mode) -> float:
        """The median token's, since rounding may send a few tokens to other experts."""
        if mode not in self._errors:
            self._errors[mode] = _median_error(self._read(mode), self.expected)
        return self._errors[mode]

    def decoding_error(self) -> float:
        """For the first conversation, token by token, in a batch that pads it."""
        length, decoder = self._lengths[0], TargetDecoder(self._target, 2)
        decoder.start([self.tokens[:1].tolist(), self.tokens.tolist()])
        steps = [decoder.feed(token.repeat(2, 1)).final[0] for token in self.tokens[1:length]]
        return _median_error(torch.cat(steps), self.expected[1:length])

    def _read(self, mode: Mode) -> Tensor:
        chosen, self._target.mode = self._target.mode, mode
        try:
            return self._target.read(self.tokens, self._lengths).final
        finally:
            self._target.mode = chosen


def _median_error(found: Tensor, expected: Tensor) -> float:
    errors = (found.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-30)
    return float(errors.median())


def _takes_our_attention(target: Target, comparison: _Comparison) -> bool:
    problem = "its code has no place for another"
    if target.size.takes_our_attention:
        try:
            error = comparison.error(Mode("torch"))
        except (TypeError, AttributeError, NotImplementedError) as failure:  # It does more with a mask than pass it on.
            problem = one_line(failure)
        else:
            if error <= comparison.tolerance:
                return True
            problem = f"ours is {error:.1e} away from it"
    logger.warning("%s keeps its own attention (%s), whose memory may grow as length squared.", target.name, problem)
    return False


def _require_decodes(target: Target, comparison: _Comparison) -> None:
    """Each hybrid has its own code for caching its recurrent state, and for keeping padding out of it."""
    try:
        error = comparison.decoding_error()
    except ValueError as failure:
        raise UserError(f"{target.name} can't decode here: {one_line(failure)} Set engine.python.") from failure
    require(
        error <= comparison.tolerance,
        f"{target.name} gives other states in a padded batch with a cache than it does alone, so its answers would be "
        "wrong. Set engine.python, so that vLLM runs it.",
    )


def _packed_tokens(target: Target) -> float:
    # A recurrent state runs on into the next conversation, and may do so too faintly to show in bf16.
    apart, limit = target.can_rewind and target.keeps_conversations_apart(), packing_limit(target.decoder.config)
    if not target.sharded:
        return limit if apart else 0
    # One call for each micro-batch is what keeps the ranks in step.
    require(apart, f"{target.name} lets packed conversations see each other. Set target.shard=false.")
    return math.inf


def _describe(mode: Mode) -> str:
    packing = "packed conversations" if mode.packed_tokens else "one conversation at a time"
    attention = f"our {mode.attention} attention" if mode.attention else "its own attention"
    fused = ", ".join(f"{kind} x {count}" for kind, count in Counter(part.kind for part in mode.fusions).items())
    return f"{packing}, with {attention} and " + (f"these fused: {fused}" if fused else "nothing fused")
