"""Builds each engine's command for serving an EAGLE-3 draft, or says why the engine can't serve it."""

from megatron_ext.eagle3.engine_form import served_taps
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.publishing.families import SGLANG, SGLANG_GUESSES_THE_NUMBERING, TENSORRT_LLM, VLLM
from megatron_ext.publishing.launch_lines import (
    cannot_tap,
    lacks_last_layer,
    no_line,
    sglang_line,
    tensorrt_llm_line,
    vllm_line,
)
from megatron_ext.target.served import ServedTarget


def launch_lines(spec: Eagle3Spec, target: ServedTarget, draft: str, count: int) -> list[str]:
    sglang = {"algorithm": "EAGLE3", "draft-model-path": draft, "num-steps": count, "eagle-topk": 1}
    sglang["num-draft-tokens"] = count + 1  # SGLang counts the target's own token too.
    # SGLang doesn't read the window from the draft's config, and its count leaves out the query's own key.
    if spec.window:
        sglang["draft-window-size"] = spec.window - 1
    tensorrt_llm = {
        "decoding_type": "Eagle3",
        "speculative_model": draft,
        "max_draft_len": count,
        # TensorRT-LLM numbers layer outputs, and doesn't read them from the draft's config.
        "eagle3_layers_to_capture": [tap - 1 for tap in served_taps(spec)],
    }
    lines = {
        VLLM: vllm_line(target, {"method": "eagle3", "model": draft, "num_speculative_tokens": count}, spec.window),
        SGLANG: sglang_line(target, sglang),
        TENSORRT_LLM: tensorrt_llm_line(target, tensorrt_llm),
    }
    reasons = {engine: cannot_tap(engine, target) or _cannot_run(engine, spec, target) for engine in lines}
    return [no_line(engine, reason) if reason else lines[engine] for engine, reason in reasons.items()]


def _cannot_run(engine: str, spec: Eagle3Spec, target: ServedTarget) -> str | None:
    taps = served_taps(spec)
    if engine != VLLM and spec.norm_before_residual:
        return "it ignores this draft's norm_before_residual."
    if engine != VLLM and len(taps) == 1:
        return "it leaves out fc for a draft with one tap, and norm_before_fc allows no unused second."
    if engine == SGLANG and target.architecture in SGLANG_GUESSES_THE_NUMBERING and taps[0] == 1:
        return "for this family it has no number for a first tap of 1."
    if engine == TENSORRT_LLM and spec.fc_norm and spec.norm_before_fc:
        return "it applies fc_norm or norm_before_fc, and this draft has both."
    if engine == TENSORRT_LLM and (spec.layers > 1 or spec.window):
        return "not known to serve a draft with several layers or a window."
    return lacks_last_layer(engine, target, taps)
