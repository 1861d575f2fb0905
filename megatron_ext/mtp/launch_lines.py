"""Builds each engine's command for serving a tuned head from its own folder, or says why the engine can't."""

import json
import shlex
from typing import Any

from megatron_ext.mtp.families import text_part
from megatron_ext.mtp.spec import MtpSpec
from megatron_ext.publishing.families import TENSORRT_LLM
from megatron_ext.publishing.launch_lines import no_line, sglang_line, vllm_line
from megatron_ext.target.served import ServedTarget

_NO_FOLDER = "not known to read a head from another folder than the model's."
_NO_PIPELINE = "# Not with pipeline parallelism, whose last stage would need an embedding from this folder."


def launch_lines(spec: MtpSpec, target: ServedTarget, draft: str, count: int) -> list[str]:
    vllm = vllm_line(target, {"method": "mtp", "model": draft, "num_speculative_tokens": count})
    if overrides := _overrides(spec):
        vllm += f" --hf-overrides {shlex.quote(json.dumps(overrides))}"
    sglang = {"algorithm": "EAGLE", "draft-model-path": draft, "num-steps": count, "eagle-topk": 1}
    sglang["num-draft-tokens"] = count + 1  # SGLang counts the target's own token too.
    return [
        vllm,
        sglang_line(target, sglang),
        no_line(TENSORRT_LLM, _NO_FOLDER),
        _NO_PIPELINE,
    ]


def _overrides(spec: MtpSpec) -> dict[str, Any]:
    """Returns the `--hf-overrides` that make vLLM build one MTP layer, where a fine-tune's config declares none."""
    key = spec.family.count_key
    if text_part(spec.config).get(key, 1) == 1:
        return {}
    return {"text_config": {key: 1}} if "text_config" in spec.config else {key: 1}
