"""Speculative decoding with a chain of draft tokens, as the engines do it.

The draft guesses greedily. The target chooses its own token at every position, greedily or by sampling, and a guess
stands while it equals that choice. Every token is thus the target's, at any temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_ext.data.chat.images import Images
from megatron_ext.drafting.protocols import DraftDecoder
from megatron_ext.target.decoding import Sampling, TargetDecoder, completions, pad_left, seeded
from megatron_ext.target.model import Target


@dataclass
class Transcript:
    """A prompt and the target's answer, with the hidden states that a draft reads."""

    prompt_length: int
    tokens: list[int]
    """The prompt, the answer, and whatever the last round gave beyond the answer's end."""
    taps: list[Tensor]
    """On the host, in pieces, for every token but the last."""
    answer_length: int | None = None
    accepted: list[int] = field(default_factory=list)
    """How many guesses stood in each round of `speculate`."""

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :][: self.answer_length]


def transcribe(
    target: Target,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    beyond: int = 0,
    images: Sequence[Images] = (),
) -> list[Transcript]:
    """Answers a batch of prompts with no draft, so that no cache is ever wound back.

    An engine counts the last round's guesses even past the answer's end. To judge those, it goes on `beyond` tokens.
    """
    transcripts = {}
    for done in completions(target, prompts, sampling, seeds, with_states=True, beyond=beyond, images=images):
        assert done.states is not None
        prompt = prompts[done.index]
        tokens = [*prompt, *done.tokens, *done.beyond]
        transcripts[done.index] = Transcript(len(prompt), tokens, [done.states.taps[:-1]], len(done.tokens))
    return [transcripts[index] for index in range(len(prompts))]


@torch.no_grad()
def speculate(
    target: Target,
    drafter: DraftDecoder,
    prompts: Sequence[list[int]],
    count: int,
    sampling: Sampling,
    seeds: Sequence[int],
    images: Sequence[Images] = (),
) -> list[Transcript]:
    """Answers a batch of prompts, with `count` guesses a round. The `drafter` is new, with a row for each."""
    device, head, generators = target.device, target.head, seeded(seeds)
    verifier = TargetDecoder(target, len(prompts))
    states = verifier.start(prompts, images)
    chosen = sampling.choose(head.logits(states.final[:, -1:]), generators)
    transcripts = [
        Transcript(len(prompt), [*prompt, token], [taps[-len(prompt) :].cpu()])
        for prompt, token, taps in zip(prompts, chosen[:, 0].tolist(), states.taps, strict=True)
    ]
    shifted = pad_left([torch.tensor(transcript.tokens[1:], device=device) for transcript in transcripts])
    drafter.read(shifted, states.taps, verifier.lengths)
    accepted = rejected = torch.zeros(len(prompts), dtype=torch.long, device=device)
    active = transcripts
    while True:
        for transcript in active:
            checked = max(len(transcript.tokens) - transcript.prompt_length - count - 1, 0)  # In earlier rounds.
            transcript.answer_length = sampling.answer_length(transcript.answer, checked)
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
        drafter.read(chosen, states.taps)
        for transcript, n, tokens, taps in zip(
            active, accepted.tolist(), chosen.tolist(), states.taps.cpu(), strict=True
        ):
            transcript.accepted.append(n)
            transcript.tokens += tokens[: n + 1]
            transcript.taps.append(taps[: n + 1])
