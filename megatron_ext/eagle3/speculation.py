"""Speculative decoding with a chain of draft tokens, as the engines do it.

The draft guesses greedily. The target chooses its own token at every position, greedily or by sampling, and a guess
stands while it equals that choice. Every token is thus the target's, at any temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.eagle3.draft import Draft
from megatron_ext.target.decoding import KVCache, Sampling, TargetDecoder, pad_left, seeded
from megatron_ext.target.model import Target


@dataclass
class Transcript:
    prompt_length: int
    tokens: list[int]
    """The prompt, the answer, and whatever the last round gave beyond the answer's end."""
    taps: list[Tensor]
    """On the host, in pieces, for every token but the last."""
    answer_length: int | None = None
    accepted: list[int] = field(default_factory=list)
    """How many guesses stood in each round."""

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :][: self.answer_length]


class DraftDecoder(KVCache):
    """A draft with a KV cache. Slot t holds the feature of token t, and token t + 1."""

    def __init__(self, draft: Draft, embedding: Tensor, count: int) -> None:
        super().__init__(count, embedding.device)
        self._draft, self._embedding, self._dtype = draft, embedding, draft.fc.weight.dtype

    def read(self, tokens: Tensor, taps: Tensor, added: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.feed(tokens, self._draft.fc(self._draft.fc_inputs(taps.to(self._dtype))), added)

    def feed(self, tokens: Tensor, features: Tensor, added: Tensor | None = None) -> tuple[Tensor, Tensor]:
        width = tokens.shape[1]
        positions, real = self.extend(width if added is None else added, width)
        slots = torch.arange(real.shape[1], device=real.device)
        # Padding sees itself, since a row with nothing to see would be NaN.
        visible = (real[:, None] & (slots < slots[-width:, None])) | (slots == slots[-width:, None])
        embedded = F.embedding(tokens, self._embedding).to(self._dtype)
        return self._draft(embedded, features, positions, visible, self.cache)

    def guess(self, output: Tensor, feature: Tensor, count: int) -> Tensor:
        """From the last slot's results, [rows, 1, hidden], to [rows, count] target ids. Leaves the cache as it was."""
        guesses: list[Tensor] = []
        for _ in range(count):
            if guesses:
                output, feature = self.feed(guesses[-1], feature)
            guesses.append(self._draft.vocabulary[self._draft.lm_head(output).max(-1).indices])
        self.keep(torch.arange(len(output), device=output.device), count - 1)
        return torch.cat(guesses, 1)


@torch.no_grad()
def speculate(
    target: Target, draft: Draft, prompts: Sequence[list[int]], count: int, sampling: Sampling, seeds: Sequence[int]
) -> list[Transcript]:
    """Answers a batch of prompts, with `count` guesses a round."""
    device, head, generators = target.device, target.head, seeded(seeds)
    verifier, drafter = TargetDecoder(target, len(prompts)), DraftDecoder(draft, target.embedding, len(prompts))
    states = verifier.start(prompts)
    chosen = sampling.choose(head.logits(states.final[:, -1:]), generators)
    transcripts = [
        Transcript(len(prompt), [*prompt, token], [taps[-len(prompt) :].cpu()])
        for prompt, token, taps in zip(prompts, chosen[:, 0].tolist(), states.taps, strict=True)
    ]
    shifted = pad_left([torch.tensor(transcript.tokens[1:], device=device) for transcript in transcripts])
    drafted = [part[:, -1:] for part in drafter.read(shifted, states.taps, verifier.lengths)]
    accepted = rejected = torch.zeros(len(prompts), dtype=torch.long, device=device)
    active = transcripts
    while True:
        for transcript in active:
            transcript.answer_length = sampling.answer_length(transcript.answer)
        going = [row for row, transcript in enumerate(active) if transcript.answer_length is None]
        if not going:
            return transcripts
        active, generators = [active[row] for row in going], [generators[row] for row in going]
        rows = torch.tensor(going, device=device)
        verifier.keep(rows, rejected[rows])
        drafter.keep(rows, rejected[rows])
        last, output, feature = (part[rows, accepted[rows]][:, None] for part in (chosen, *drafted))

        guesses = drafter.guess(output, feature, count)
        states = verifier.feed(torch.cat([last, guesses], 1))
        chosen = sampling.choose(head.logits(states.final), generators)
        accepted = (chosen[:, :-1] == guesses).cumprod(1).sum(1)
        rejected, drafted = count - accepted, list(drafter.read(chosen, states.taps))
        for transcript, n, tokens, taps in zip(
            active, accepted.tolist(), chosen.tolist(), states.taps.cpu(), strict=True
        ):
            transcript.accepted.append(n)
            transcript.tokens += tokens[: n + 1]
            transcript.taps.append(taps[: n + 1])
