"""Run by vLLM's own Python: answers prompts with a draft, and prints vLLM's counts and sampled answers as JSON."""

import json
import os
import sys

os.environ.update(
    VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1"
)
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_OMP_THREADS_BIND="nobind")


def one_for_each_token(values, cumulative_counts, _, replace_from=0, replace_to=0):
    """The CPU build's own spreads each request's temperature over a copy that it drops, and returns raw memory."""
    counts = cumulative_counts.diff(prepend=cumulative_counts[:1] * 0)
    return values.where(values != replace_from, replace_to).repeat_interleave(counts)


if __name__ == "__main__":
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform
    from vllm.v1.sample import rejection_sampler

    if current_platform.is_cpu():
        rejection_sampler.expand_batch_to_tokens = one_for_each_token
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
    sampling = [SamplingParams(temperature=job["temperature"], max_tokens=24, seed=n) for n in range(len(prompts))]
    sampled = [list(done.outputs[0].token_ids) for done in engine.generate(prompts, sampling, use_tqdm=False)]
    result = {"rounds": rounds, "acceptance_length": 1 + accepted / rounds, "sampled": sampled}
    print("\nRESULT", json.dumps(result), flush=True)
