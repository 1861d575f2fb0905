"""Speculative decoding with a chain of draft tokens, as the engines do it: the oracle for replay.

The draft guesses greedily. The target chooses its own token at every position, greedily or by sampling, and a guess
stands while it equals that choice. Every token is thus the target's, at any temperature.
"""

from dataclasses import dataclass, field

import torch

from megatron_ext.drafting.speculation import Transcript
from megatron_ext.target.decoding import TargetDecoder
from megatron_ext.target.decoding.prefill import pad_left


@dataclass
class Speculated(Transcript):
    accepted: list[int] = field(default_factory=list)
    """The number of accepted draft tokens in each round."""


def answer_length(sampling, tokens):
    """Where the answer ends, its stop token included, or None if it goes on."""
    for length, token in enumerate(tokens, 1):
        if token in sampling.stop_ids or length == sampling.max_new_tokens:
            return length
    return None


@torch.no_grad()
def speculate(target, drafter, prompts, count, sampling, seeds, images=()):
    """Answers a batch of prompts, with `count` guesses a round. The `drafter` is new, with a row for each."""
    device, head, generators = target.device, target.head, [torch.Generator().manual_seed(seed) for seed in seeds]
    verifier = TargetDecoder(target, len(prompts))
    states = verifier.start(prompts, images)
    chosen = sampling.choose(head.logits(states.final[:, -1:]), generators)
    transcripts = [
        Speculated(len(prompt), [*prompt, token], [taps[-len(prompt) :].cpu()])
        for prompt, token, taps in zip(prompts, chosen[:, 0].tolist(), states.aux_hidden_states, strict=True)
    ]
    shifted = pad_left([torch.tensor(transcript.tokens[1:], device=device) for transcript in transcripts])
    drafter.read(shifted, states.aux_hidden_states, verifier.lengths)
    accepted = rejected = torch.zeros(len(prompts), dtype=torch.long, device=device)
    active = transcripts
    while True:
        for transcript in active:
            transcript.answer_length = answer_length(sampling, transcript.answer)
        going = [row for row, transcript in enumerate(active) if transcript.answer_length is None]
        if not going:
            return transcripts
        active, generators = [active[row] for row in going], [generators[row] for row in going]
        rows = torch.tensor(going, device=device)
        verifier.keep(rows, rejected[rows])
        drafter.keep(rows, rejected[rows])

        guesses = drafter.guess(count)
        states = verifier.feed(torch.cat([chosen[rows, accepted[rows]][:, None], guesses], 1))
        chosen = sampling.choose(head.logits(states.final), generators)
        accepted = (chosen[:, :-1] == guesses).cumprod(1).sum(1)
        rejected = count - accepted
        drafter.read(chosen, states.aux_hidden_states)
        for transcript, n, tokens, taps in zip(
            active, accepted.tolist(), chosen.tolist(), states.aux_hidden_states.cpu(), strict=True
        ):
            transcript.accepted.append(n)
            transcript.tokens += tokens[: n + 1]
            transcript.aux_hidden_states.append(taps[: n + 1])
