"""Run by vLLM's own Python: answers prompts with a draft, and prints vLLM's counts as JSON."""

import json
import os
import sys

os.environ.update(
    VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1"
)
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_OMP_THREADS_BIND="nobind")

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    job = json.load(sys.stdin)
    speculation = {"method": "eagle3", "model": job["draft"], "num_speculative_tokens": job["num_draft_tokens"]}
    limits = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "max_num_seqs": 64}
    engine = LLM(
        job["target"],
        speculative_config=speculation,
        dtype="float32",
        enforce_eager=True,
        disable_log_stats=False,
        **limits,
    )
    prompts = [{"prompt_token_ids": tokens} for tokens in job["prompts"]]
    engine.generate(prompts, SamplingParams(temperature=0, max_tokens=job["max_new_tokens"]), use_tqdm=False)
    counters = {metric.name: metric for metric in engine.get_metrics()}
    rounds, accepted = (counters[f"vllm:spec_decode_num_{name}"].value for name in ("drafts", "accepted_tokens"))
    print("\nRESULT", json.dumps({"rounds": rounds, "acceptance_length": 1 + accepted / rounds}), flush=True)
