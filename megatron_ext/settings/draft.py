"""The settings that follow from the drafting method, from the draft's shape, and from the draft to start from."""

from typing import Any

from megatron_ext.config import Config
from megatron_ext.drafting.config import USUAL_DEPTH
from megatron_ext.drafting.spec import Spec, block_of
from megatron_ext.errors import require
from megatron_ext.evaluation.config import USUAL_DRAFT_TOKENS
from megatron_ext.methods import SHIPPED, SHIPPED_METHOD, AnyMethod

SHAPE_KEYS = ("taps", "layers", "window", "intermediate_size")
_KEPT_FROM_A_START = ("vocab_size", "fc_norm", "norm_output")
_SWITCHED_OFF = {"fc_norm": False, "norm_output": False, "head_init": "target", "attention_init": "random"}
"""The value of each key for a method that lacks the feature. For the other keys, it is null."""


def unsupported_values(config: Config, method: AnyMethod) -> dict[str, Any]:
    """Returns the keys that ask for a feature that the method lacks, each with the value that it gets instead."""
    values = {f"draft.{key}": _SWITCHED_OFF.get(key) for key in method.lacks}
    return {key: value for key, value in values.items() if config.get(key) != value}


def with_method_limits(config: Config, method: AnyMethod) -> Config:
    """Switches off what the method lacks. An MTP run starts from the target's own head, unless it names another."""
    require(
        not (config.draft.weighs_prefixes and config.draft.chain_top_k),
        f"draft.loss={config.draft.loss} weights whole chains, so none can end early. Set draft.chain_top_k=null.",
    )
    if method.name == SHIPPED_METHOD:
        config = config.fill({"draft.path": SHIPPED}, "the target's own head")
    return config.fill(unsupported_values(config, method), f"{method.name}, which lacks it", overrule=True)


def with_shape(config: Config, method: AnyMethod, spec: Spec) -> Config:
    """Writes the draft's final shape into the keys that are still null, so that `config.yaml` shows it."""

    def values_of(keys: tuple[str, ...]) -> dict[str, Any]:
        return {f"draft.{key}": getattr(spec, key) for key in keys if key not in method.lacks and hasattr(spec, key)}

    start, shape = config.draft.path, values_of(SHAPE_KEYS)
    unset = {key: value for key, value in shape.items() if config.get(key) is None and (start or value is not None)}
    config = config.fill(unset, "draft.path" if start else "the target's shape", overrule=True)
    if start:
        kept = values_of(_KEPT_FROM_A_START)
        if not config.is_open("draft.vocab_size"):
            del kept["draft.vocab_size"]
        config = config.fill(kept, "draft.path", overrule=True)
    return with_chain_lengths(config, spec)


def with_chain_lengths(config: Config, spec: Spec) -> Config:
    """Fills the numbers of draft tokens to train and to evaluate. For a block drafter, they default to its block."""
    block = block_of(spec)
    lengths = {
        "draft.depth": block or USUAL_DEPTH,
        "eval.num_draft_tokens": block or USUAL_DRAFT_TOKENS,
        "eval.longest_chain": max(block or 0, USUAL_DEPTH),
    }
    unset = {key: length for key, length in lengths.items() if config.get(key) is None}
    return config.fill(unset, "the draft's block" if block else "the default", overrule=True)


def with_baseline(config: Config, baseline: str | None, source: str) -> Config:
    return config.fill({"eval.baseline": baseline}, source, overrule=True)
