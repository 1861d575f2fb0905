"""Run by vLLM's own Python: like vllm_proposals.py, but each engine starts with another draft, and swaps.

After the swap, a load of the first draft fails halfway, and must leave no trace.
"""

import functools
import itertools
import json
import runpy
import sys
import time
from pathlib import Path
from unittest.mock import patch

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "megatron_ext" / "serving" / "plugin"))


def swap(llm, folder):
    def step(*arguments):
        (reply,) = llm.collective_rpc("megatron_eagle_swap", args=arguments)
        return reply

    assert (reply := step("read", folder)) == {"result": None}, reply
    while (reply := step("digest")) == {"result": None}:
        time.sleep(0.01)
    return step("load") if "result" in reply else reply


def addresses(model):
    named = ((name, vars(module) | module._parameters | module._buffers) for name, module in model.named_modules())
    return {
        (name, key): one.data_ptr() for name, held in named for key, one in held.items() if hasattr(one, "data_ptr")
    }


def swapped(start, target, speculative_config, **options):
    second = speculative_config["model"]
    first = f"{second}-first"
    if speculative_config["method"] == "dspark":  # Its speculator then keeps a copy of `d2t`.
        speculative_config["draft_sample_method"] = "probabilistic"
    extension = "megatron_eagle_live.worker.WorkerExtension"
    llm = start(
        target, speculative_config=speculative_config | {"model": first}, worker_extension_cls=extension, **options
    )
    draft = llm.llm_engine.model_executor.driver_worker.worker.get_draft_model()
    before = addresses(draft)
    for folder in (first, second):
        assert (reply := swap(llm, folder)) == {"result": None}, reply

    def half_of(tensors, load=draft.load_weights):
        load(itertools.islice(tensors, 7))
        raise MemoryError("no room")

    with patch.object(draft, "load_weights", half_of):
        assert "was undone" in swap(llm, first)["reason"]
    after = addresses(draft)
    assert {key: before[key] for key in after} == after, "A CUDA graph would read the old tensors."
    return llm


if __name__ == "__main__":
    script, jobs = runpy.run_path(str(HERE / "vllm_proposals.py")), json.load(sys.stdin)
    if any(job["method"] == "dspark" for job in jobs):
        script["let_the_cpu_run_v2"]()
    script["norm_each_layers_keys_by_its_own_weight"]()
    import vllm
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    vllm.LLM = functools.partial(swapped, vllm.LLM)
    print("\nRESULT", json.dumps(list(map(script["serve"], jobs))), flush=True)
