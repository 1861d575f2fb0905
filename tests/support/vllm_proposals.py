"""Run by vLLM's own Python: serves each draft in turn, and prints its proposals and counts as JSON.

The CPU build needs two mends for block drafters, and a GPU's needs neither.
"""

import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

os.environ.update(
    VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1"
)
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")


def let_the_cpu_run_v2():
    """DSpark and DFlash 2 need the V2 runner, whose kernels Triton can interpret. vLLM seeks a backend only once."""
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    with patch.dict(backends, cpu=SimpleNamespace(driver=SimpleNamespace(is_active=bool), compiler=None)):
        import vllm.triton_utils  # noqa: F401


def norm_each_layers_keys_by_its_own_weight():
    from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model

    def normed(model, keys):
        scale = (keys.square().mean(-1, keepdim=True) + model._rms_norm_eps).rsqrt()
        return keys * scale * model._k_norm_weights.view(len(keys), 1, 1, -1)

    DFlashQwen3Model._normalize_context_k = normed


def serve(job):
    from vllm import LLM, SamplingParams

    speculation = {"method": job["method"], "model": job["draft"], "num_speculative_tokens": job["num_draft_tokens"]}
    limits = {"max_model_len": 512, "max_num_batched_tokens": 1024, "max_num_seqs": 64, "enable_prefix_caching": False}
    options = {"dtype": "float32", "enforce_eager": True, "disable_log_stats": False, "async_scheduling": False}
    llm = LLM(job["target"], speculative_config=speculation, **limits | options | job.get("options", {}))
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    runner, proposals = llm.llm_engine.model_executor.driver_worker.worker.model_runner, []
    asked = []
    hand_over = scheduler.update_draft_token_ids

    def note(drafted):
        for name, guesses in zip(drafted.req_ids, drafted.draft_token_ids, strict=True):
            if name in scheduler.requests and scheduler.requests[name].num_output_tokens:
                kept = getattr(runner, "req_states", None)  # The V2 runner gives the scheduler placeholders.
                real = kept.draft_tokens[kept.req_id_to_index[name]].tolist() if kept else guesses
                proposals.append([list(scheduler.requests[name].all_token_ids), list(real)])
                asked.append(name.partition("-")[0])
        hand_over(drafted)

    scheduler.update_draft_token_ids = note
    sampling = SamplingParams(temperature=0, max_tokens=job["max_new_tokens"])
    if "chats" in job:  # vLLM then applies the template and the processor itself.
        done = llm.chat(job["chats"], sampling, use_tqdm=False)
    else:
        done = llm.generate([{"prompt_token_ids": tokens} for tokens in job["prompts"]], sampling, use_tqdm=False)
    names = [one.request_id for one in done]
    counters = {metric.name: metric for metric in llm.get_metrics()}
    rounds, accepted = (counters[f"vllm:spec_decode_num_{name}"].value for name in ("drafts", "accepted_tokens"))
    llm.llm_engine.engine_core.shutdown()
    return {
        "proposals": proposals,
        "cache_groups": len(scheduler.kv_cache_config.kv_cache_groups),
        "asked": list(map(names.index, asked)),
        "prompts": [list(one.prompt_token_ids) for one in done],
        "answers": [list(one.outputs[0].token_ids) for one in done],
        "acceptance_length": 1 + accepted / rounds,
    }


if __name__ == "__main__":
    import torch

    jobs = json.load(sys.stdin)
    if not torch.cuda.is_available():
        if any(job["method"] == "dspark" or job.get("runner") == "V2" for job in jobs):
            let_the_cpu_run_v2()
        norm_each_layers_keys_by_its_own_weight()
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # It only keeps CUDA out of this process, slowly.
    print("\nRESULT", json.dumps(list(map(serve, jobs))), flush=True)
