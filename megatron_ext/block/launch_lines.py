"""Builds each engine's command for serving a block drafter, or says why the engine can't serve it."""

from megatron_ext.block.spec import BlockSpec
from megatron_ext.publishing.families import BLOCKS_IN_SGLANG, SGLANG, VLLM
from megatron_ext.publishing.launch_lines import cannot_tap, lacks_last_layer, no_line, sglang_line, vllm_line
from megatron_ext.target.served import ServedTarget


def launch_lines(spec: BlockSpec, method: str, target: ServedTarget, draft: str, count: int) -> list[str]:
    vllm = vllm_line(target, {"method": method, "model": draft, "num_speculative_tokens": count}, spec.window)
    # SGLang counts the target's own token too.
    length = {"dspark-block-size": count} if method == "dspark" else {"num-draft-tokens": count + 1}
    lines = {
        VLLM: vllm,
        SGLANG: sglang_line(target, {"algorithm": method.upper(), "draft-model-path": draft, **length}),
    }
    reasons = {VLLM: cannot_tap(VLLM, target), SGLANG: _not_in_sglang(spec, method, target)}
    reasons = {engine: reason or lacks_last_layer(engine, target, spec.taps) for engine, reason in reasons.items()}
    return [no_line(engine, reason) if reason else lines[engine] for engine, reason in reasons.items()]


def _not_in_sglang(spec: BlockSpec, method: str, target: ServedTarget) -> str | None:
    fix = "One that both serve has draft.vocab_size=null and draft.freeze_head=true."
    if spec.own_head and spec.selector_rank:
        return f"it refuses a DFlash 2 draft with its own head, which is for vLLM only. {fix}"
    if spec.vocab_size < spec.target_vocab_size or (spec.own_head and method == "dspark"):
        return f"it would drop this draft's own head, which is for vLLM only. {fix}"
    if target.architecture is None or target.architecture in BLOCKS_IN_SGLANG:
        return None
    return f"not known to give a block drafter the hidden states of a {target.architecture}."
