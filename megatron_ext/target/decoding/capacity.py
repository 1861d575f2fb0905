"""The rule that sizes a decoder for a device's free memory."""

from dataclasses import dataclass

from megatron_ext.errors import require
from megatron_ext.files import gigabytes
from megatron_ext.kernels.paged_attention import PAGE
from megatron_ext.target.decoding.choice import Decoding
from megatron_ext.target.decoding.paged import PREFILL_TOKENS, prefill_group
from megatron_ext.target.decoding.requests import Capacity
from megatron_ext.target.memory import TargetMemory

MOST_SLOTS = {"cpu": 64, "cuda": 256}
"""Above about this many rows, a step is limited by arithmetic and no longer by reading the weights."""
_USABLE_SHARE = 0.85
"""The share of free memory to use. The rest is for fragmentation, CUDA graphs and the draft under evaluation."""
_USUAL_TOKENS = 1024
"""Each slot gets cache for this many tokens. Pages are shared, so any one stream may have far more."""
_BYTES_PER_LOGIT = 40
"""Top-p sampling holds a row's logits several times over: sorted, with their indices, and summed in fp64."""


@dataclass(frozen=True)
class Demand:
    """The work that a decoder is sized for."""

    requests: int
    longest_prompt: int
    longest: int
    """The most tokens of a prompt and its answer."""
    slots: int | None
    """The user's batch size, if they set one."""


def fit_capacity(decoding: Decoding, memory: TargetMemory, taps: int, demand: Demand, free_bytes: int) -> Capacity:
    usable = int(_USABLE_SHARE * free_bytes)
    slot_bytes = _BYTES_PER_LOGIT * memory.vocab_size + decoding.bytes_per_slot
    most_slots = min(demand.slots or MOST_SLOTS[memory.device_type], max(demand.requests, 1))
    group = prefill_group(most_slots)
    if decoding.paged:
        prefilled = max(min(PREFILL_TOKENS, group * demand.longest_prompt), demand.longest_prompt)
        # A bound on prompts that none may reach must not take all the memory.
        usable -= min(memory.reading(prefilled, demand.longest_prompt, taps), usable // 2)
        usable -= min(group * decoding.bytes_per_slot, usable // 4)
        token_bytes, usual_tokens = decoding.bytes_per_token, min(demand.longest, _USUAL_TOKENS)
    else:  # The whole batch is read in one call, and its cache is copied whenever a row leaves.
        token_bytes, usual_tokens = 2 * memory.cached_token() + memory.per_token(taps), min(demand.longest, PAGE)
    fitting = usable // (slot_bytes + usual_tokens * token_bytes)
    slots = most_slots if demand.slots else min(most_slots, max(fitting, 1))
    tokens = (usable - slots * slot_bytes) // token_bytes
    require(
        tokens >= PAGE,
        f"The {gigabytes(free_bytes)} that are free beside the target leave no KV cache for {slots} answers at once. "
        "Leave generate.batch_size and eval.batch_size unset, or set engine.python to use several GPUs.",
    )
    return Capacity(slots, min(tokens, (slots + group) * (demand.longest + PAGE)), demand.longest)
