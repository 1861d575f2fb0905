"""Counts acceptance as vLLM does, from real rounds or by replaying an answer."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.eagle3.draft import Draft
from megatron_ext.eagle3.speculation import Transcript
from megatron_ext.eagle3.unroll import unrolled_logits


def tally(accepted: Iterable[int], num_draft_tokens: int) -> dict[str, Any]:
    """`accepted` has the number of guesses that stood, for each round."""
    counts = np.fromiter(accepted, int)
    return {
        "acceptance_length": 1 + float(counts.mean()) if len(counts) else None,
        "num_draft_tokens": num_draft_tokens,
        "rounds": len(counts),
        "accepted_per_position": [int((counts > position).sum()) for position in range(num_draft_tokens)],
    }


def run_lengths(draft: Draft, embedding: Tensor, transcript: Transcript, longest: int) -> list[int]:
    """How many guesses would stand in a round that began after each token of the answer.

    The answer doesn't depend on the draft, so this needs no further pass of the target.
    """
    tokens = np.array(transcript.tokens)
    anchors = np.arange(len(transcript.answer) - 1) + transcript.prompt_length - 1
    if not len(anchors):
        return []
    taps = F.pad(torch.cat(transcript.taps), (0, 0, 0, 1))
    chunks = unrolled_logits(draft, embedding, tokens, taps, anchors, longest)
    guesses = torch.cat([draft.vocabulary[logits.max(-1).indices] for logits in chunks]).cpu().numpy()
    truth = np.pad(tokens, (0, longest), constant_values=-1)[anchors[:, None] + 2 + np.arange(longest)]
    return (guesses == truth).cumprod(1).sum(1).tolist()


def replay(runs: Sequence[int], num_draft_tokens: int) -> list[int]:
    """The guesses that would stand in each round, from an answer's `run_lengths`."""
    accepted, place = [], 0
    while place < len(runs):
        accepted.append(min(runs[place], num_draft_tokens))
        place += accepted[-1] + 1
    return accepted


def by_context(answers: Iterable[tuple[int, Sequence[int]]], num_draft_tokens: int) -> dict[str, dict[str, Any]]:
    """Rounds by how many tokens came before them. Each answer is its prompt's length and its rounds."""
    buckets: dict[int, list[int]] = {}
    for length, rounds in answers:
        for accepted in rounds:
            buckets.setdefault(max(length.bit_length(), 6), []).append(accepted)
            length += accepted + 1
    return {
        f"{0 if bits == 6 else 2 ** (bits - 1)}-{2**bits - 1}": tally(rounds, num_draft_tokens)
        for bits, rounds in sorted(buckets.items())
    }
