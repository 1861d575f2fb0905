"""The target's answer with its hidden states, from which any draft's speculative decoding can be replayed.

A draft token is accepted while it equals the target's own choice, greedy or sampled. So no draft changes an answer.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from megatron_ext.target.decoding import Completion


@dataclass
class Transcript:
    """A prompt and the target's answer, with the hidden states that a draft reads."""

    prompt_length: int
    tokens: list[int]
    """The prompt, the answer, and the tokens beyond its end that an engine would verify in its last round."""
    aux_hidden_states: list[Tensor]
    """The auxiliary hidden states of every token but the last, in pieces on the host."""
    answer_length: int | None = None

    @classmethod
    def of(cls, done: Completion) -> Self:
        assert done.states is not None
        prompt = done.request.prompt
        return cls(
            len(prompt), [*prompt, *done.tokens, *done.beyond], [done.states.aux_hidden_states[:-1]], len(done.tokens)
        )

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :][: self.answer_length]
