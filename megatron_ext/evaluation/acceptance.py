"""Counts acceptance as vLLM does, by replaying an answer."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.evaluation.intervals import Rounds, acceptance_interval, paired_difference
from megatron_ext.target.embedding_and_head import EmbeddingAndHead


def tally(accepted: Iterable[int], num_draft_tokens: int) -> dict[str, Any]:
    """Sums up `accepted`, which has the number of accepted draft tokens in each round."""
    counts = np.fromiter(accepted, int)
    return {
        "acceptance_length": 1 + float(counts.mean()) if len(counts) else None,
        "num_draft_tokens": num_draft_tokens,
        "rounds": len(counts),
        "accepted_per_position": [int((counts > position).sum()) for position in range(num_draft_tokens)],
    }


def tally_prompts(rounds: Rounds, num_draft_tokens: int) -> dict[str, Any]:
    """Returns the `tally` of these rounds, with the number of prompts and the confidence interval.

    The acceptance length is pooled over all rounds, as in an engine. Many papers give the mean by prompt.
    """
    counted = tally((accepted for answer in rounds for accepted in answer), num_draft_tokens)
    lengths = [1 + statistics.fmean(answer) for answer in rounds if answer]
    return counted | {
        "mean_by_prompt": statistics.fmean(lengths) if lengths else None,
        "prompts": len(rounds),
        "interval": acceptance_interval(rounds, num_draft_tokens),
    }


def compare(rounds: Rounds, baseline: Rounds, num_draft_tokens: int) -> dict[str, Any]:
    """Returns the baseline's own figures, and how far the draft with these `rounds` is above it."""
    return tally_prompts(baseline, num_draft_tokens) | paired_difference(rounds, baseline)


@torch.no_grad()
def replay(
    draft: Drafter, frozen: EmbeddingAndHead, transcript: Transcript, counts: Sequence[int]
) -> dict[int, list[int]]:
    """Returns the accepted draft tokens in each round, for each number of draft tokens in `counts`.

    The answer doesn't depend on the draft, so this needs no further pass of the target.
    """
    tokens = np.array(transcript.tokens)
    anchors = np.arange(len(transcript.answer) - 1) + transcript.prompt_length - 1
    if not len(anchors):
        return {count: [] for count in counts}
    aux_hidden_states = F.pad(torch.cat(transcript.aux_hidden_states), (0, 0, 0, 1)).to(frozen.embedding.device)
    truth = np.pad(tokens, (0, max(counts)), constant_values=-1)[anchors[:, None] + 2 + np.arange(max(counts))]
    proposals = draft.guess_at(frozen, tokens, aux_hidden_states, anchors, counts)
    return {
        count: _rounds((proposed.cpu().numpy() == truth[:, :count]).cumprod(1).sum(1).tolist())
        for count, proposed in zip(counts, proposals, strict=True)
    }


def _rounds(accepted_at: Sequence[int]) -> list[int]:
    """Returns the accepted draft tokens in each round. A round that began at token i would accept `accepted_at[i]`."""
    accepted, place = [], 0
    while place < len(accepted_at):
        accepted.append(accepted_at[place])
        place += accepted_at[place] + 1
    return accepted


def by_context(answers: Iterable[tuple[int, Sequence[int]]], num_draft_tokens: int) -> dict[str, dict[str, Any]]:
    """Tallies the rounds by the length of their context. Each answer is given as its prompt's length and its rounds."""
    buckets: dict[int, list[int]] = {}
    for length, rounds in answers:
        for accepted in rounds:
            buckets.setdefault(max(length.bit_length(), 6), []).append(accepted)
            length += accepted + 1
    return {
        f"{0 if bits == 6 else 2 ** (bits - 1)}-{2**bits - 1}": tally(rounds, num_draft_tokens)
        for bits, rounds in sorted(buckets.items())
    }
