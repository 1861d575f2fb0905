"""Chooses the fastest decoder whose states agree with the target's plain pass."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from megatron_ext.errors import one_line, require
from megatron_ext.kernels.paged_attention import PAGE
from megatron_ext.monitoring.progress import progress
from megatron_ext.target.decoding.graphs import Graphs
from megatron_ext.target.decoding.padded import PaddedRunner
from megatron_ext.target.decoding.paged import PagedRunner
from megatron_ext.target.decoding.requests import Capacity, Completion, Request, Runner
from megatron_ext.target.decoding.sampling import Sampling
from megatron_ext.target.decoding.scheduler import Scheduler
from megatron_ext.target.model import Target, median_error, packing_limit, rounding_tolerance

logger = logging.getLogger(__name__)

_TRIAL_CAPACITY = Capacity(slots=3, tokens=8 * PAGE, longest=2 * PAGE)


@dataclass(frozen=True)
class Decoding:
    """The way in which a target decodes."""

    paged: bool = False
    graphed: bool = False
    bytes_per_token: int = 0
    """The size of the paged cache for one token."""
    bytes_per_slot: int = 0
    """The size of one stream's recurrent states."""

    def runner(self, target: Target, capacity: Capacity) -> Runner:
        if not self.paged:
            return PaddedRunner(target, capacity)
        return PagedRunner(target, capacity, Graphs() if self.graphed else None)

    def __str__(self) -> str:
        if not self.paged:
            return "one padded batch at a time"
        return "with continuous batching" + (", and replays each step from a CUDA graph" if self.graphed else "")


@progress("compiling and checking the target's decoder")
def choose_decoding(target: Target, longest: int) -> Decoding:
    """Chooses a decoder for streams of at most `longest` tokens. All ranks of a sharded target must call it."""
    problem = _reason_not_to_page(target, longest)
    if not problem:
        runner = PagedRunner(target, _TRIAL_CAPACITY)
        problem = _fault_of(runner)
    if problem:
        logger.warning("%s can't use the paged KV cache, so it decodes slowly: %s.", target.name, problem)
        fault = None if target.can_rewind else _fault_of(PaddedRunner(target, _TRIAL_CAPACITY))
        require(
            not fault,
            f"{target.name} gives other states in a padded batch with a cache than it does alone ({fault}), so its "
            "answers would be wrong. Set engine.python, so that vLLM runs it.",
        )
        return Decoding()
    recurrent_bytes = runner.recurrent.bytes_per_slot if runner.recurrent else 0
    decoding = Decoding(True, False, runner.pages.bytes_per_token, recurrent_bytes)
    if target.device.type != "cuda" or target.sharded:
        return decoding
    if runner.is_all_fused:
        problem = _fault_of(PagedRunner(target, _TRIAL_CAPACITY, Graphs(forbid_waits=True)))
    else:
        problem = "its attention runs on the torch path"
    if problem:
        logger.warning("%s can't decode in a CUDA graph, so each step waits for the host: %s.", target.name, problem)
    return replace(decoding, graphed=not problem)


def _reason_not_to_page(target: Target, longest: int) -> str | None:
    if not target.mode.attention:
        return "it runs its own attention"
    limit = packing_limit(target.decoder.config)
    return f"past {limit:,} tokens, its states depend on the longest row of a batch" if longest > limit else None


def _fault_of(runner: Runner) -> str | None:
    """Decodes a few streams that join, leave and change slots. Returns what went wrong, if anything did."""
    target, generator = runner.target, torch.Generator().manual_seed(0)
    crosses_a_page = PAGE - 2 if target.mode.attention == "triton" else 7
    requests = []
    for index, (prompt_length, answer_length) in enumerate([(5, 2), (1, 3), (crosses_a_page, 4), (3, 3)]):
        prompt = torch.randint(len(target.embedding), (prompt_length,), generator=generator).tolist()
        requests.append(Request(index, prompt, Sampling(answer_length, ()), seed=0, with_states=True))
    try:
        answers = list(Scheduler(runner).run(requests))
    except Exception as failure:  # A model's own code fails in many ways on a cache that it doesn't know.
        return f"it failed with {type(failure).__name__}: {one_line(failure)}"
    error = max(_decoding_error(target, answer) for answer in answers)
    return None if error <= rounding_tolerance(target) else f"its states are {error:.1e} away from the plain pass"


def _decoding_error(target: Target, answer: Completion) -> float:
    assert answer.states is not None
    tokens, decoded = [*answer.request.prompt, *answer.tokens], slice(-len(answer.tokens) - 1, None)
    expected = target.read(torch.tensor(tokens, device=target.device), [len(tokens)]).final
    error = median_error(answer.states.final[decoded], expected[decoded].cpu())
    return math.inf if math.isnan(error) else error


def completions(target: Target, requests: Sequence[Request], context: int = sys.maxsize) -> Iterator[Completion]:
    """Answers a few requests all at once, with a cache that is large enough for them all."""
    longest = max(len(one.prompt) + one.sampling.max_new_tokens + one.beyond for one in requests)
    capacity = Capacity(len(requests), len(requests) * (longest + PAGE), longest)
    return Scheduler(choose_decoding(target, longest).runner(target, capacity), context).run(requests)
