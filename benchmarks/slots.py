"""Counts how full the decoder's slots are on long, uneven answers: `python -m benchmarks.slots`.

The scheduler and the pages are real. A step runs no model, since no count depends on the tokens.
"""

import numpy as np
import torch
from transformers import AutoConfig

from megatron_ext.target.decoding import Capacity, Request, Sampling, Scheduler
from megatron_ext.target.decoding.graphs import graph_rows
from megatron_ext.target.decoding.paged import PagedRunner
from megatron_ext.target.decoding.requests import Stream
from megatron_ext.target.loading import random_target
from megatron_ext.target.model import States

ANSWERS, SHORTEST, LONGEST, PROMPT_TOKENS = 2000, 100, 3000, 100
H100_CACHE_TOKENS = 360_000
"""About the size of KV cache that the decoder takes on an H100 beside Qwen3-8B."""
_STEP_S, _ROW_S, _CACHED_TOKEN_S = 8.0e-3, 2.5e-6, 5.33e-8
"""A fit to the H100's graph timings in docs/performance.md."""
_HOST_S, _PREFILL_S, _PROMPT_TOKEN_S = 1.5e-3, 40e-3, 24e-6
"""An assumed time between two steps, and the measured least time of a call and time for each token read."""


class CountingRunner(PagedRunner):
    """Counts the graphs' rows, and adds up an estimate of an H100's time."""

    rows, seconds = 0, 0.0

    def prefill(self, streams: list[Stream]) -> list[States]:
        self.seconds += max(_PREFILL_S, _PROMPT_TOKEN_S * sum(len(stream.tokens) for stream in streams))
        return super().prefill(streams)

    def step(self, streams: list[Stream]) -> States:
        rows, cached = graph_rows(len(streams), self.capacity.slots), sum(len(stream.tokens) for stream in streams)
        self.rows += rows
        self.seconds += _HOST_S + _STEP_S + _ROW_S * rows + _CACHED_TOKEN_S * cached
        return super().step(streams)

    def _forward(self, rows: int) -> None:
        """Leaves the step's output as it is."""


def main() -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama", **sizes, vocab_size=8)
    target = random_target(config, torch.device("cpu"), torch.float32, [], "torch")
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, ANSWERS).tolist()
    requests = [Request(index, [1] * PROMPT_TOKENS, Sampling(length, ()), 0) for index, length in enumerate(lengths)]
    for slots in (64, 128, 256):
        runner = CountingRunner(target, Capacity(slots, H100_CACHE_TOKENS, PROMPT_TOKENS + LONGEST))
        scheduler = Scheduler(runner)
        tokens = sum(len(done.tokens) for done in scheduler.run(requests))
        print(
            f"{slots} slots: {scheduler.occupancy:.1%} in use, {scheduler.used_slots / runner.rows:.1%} of the graphs' "
            f"rows, {scheduler.preemptions} preemptions, an estimated {tokens / runner.seconds:,.0f} tokens/s"
        )


if __name__ == "__main__":
    main()
