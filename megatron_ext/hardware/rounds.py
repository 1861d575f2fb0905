"""The time of a round of speculative decoding, and the speed-up that follows from it at a given load."""

import math
from dataclasses import dataclass, replace

from megatron_ext.hardware.rates import Rates
from megatron_ext.hardware.roofline import ModelShape, pass_seconds

# An engine's own work, in units of a layer's small kernels.
_STEP = 8
"""Scheduling a step, preparing its inputs and sampling."""
_VERIFYING = 3
"""Preparing a round's draft tokens, and rejecting some."""
_DRAFTING = 2
"""Preparing a draft's pass, and choosing its tokens."""


@dataclass(frozen=True)
class DraftShape:
    """The sizes that a draft's time in an engine depends on."""

    body: ModelShape
    """The layers and the head."""
    fc: int = 0
    """The parameters that fuse the target's hidden states, which run once a round."""
    is_block: bool = False
    """True if one pass proposes all of a round's draft tokens."""
    per_token: int = 0
    """The parameters that a block drafter reads again for each further draft token, such as a Markov head."""


@dataclass(frozen=True)
class Load:
    """The requests that a server has in flight, and their mean lengths in tokens."""

    requests: int
    prompt: float
    answer: float

    @property
    def context(self) -> float:
        return self.prompt + self.answer / 2


@dataclass(frozen=True)
class Server:
    """A target on some hardware, under some load."""

    target: ModelShape
    rates: Rates
    load: Load

    def speed_up(self, draft: DraftShape | None, count: float, acceptance_length: float) -> float:
        """Returns the tokens/s with `count` draft tokens a round, over those of the target alone.

        A `draft` of None costs nothing, as n-gram lookup does. Its `count` is the mean over all rounds.
        """
        return self.tokens_per_s(draft, count, acceptance_length) / self.tokens_per_s()

    def tokens_per_s(self, draft: DraftShape | None = None, count: float = 0, acceptance_length: float = 1) -> float:
        """Returns the answer tokens of all requests in a second. The time includes reading their prompts."""
        load = self.load
        rounds = (load.answer - 1) / acceptance_length
        seconds = rounds * self.round_seconds(draft, count) + load.requests * self._prompt_seconds(draft)
        return load.requests * load.answer / seconds

    def round_seconds(self, draft: DraftShape | None, count: float) -> float:
        """Returns the time to verify `count` draft tokens for every request, and to propose the next ones."""
        engine = (_STEP + _VERIFYING * bool(count)) * self.rates.layer_s
        verifying = self._pass(self.target, count + 1)
        return engine + verifying + (self._drafting_seconds(draft, count) if draft else 0)

    def _drafting_seconds(self, draft: DraftShape, count: float) -> float:
        overhead = _DRAFTING * self.rates.layer_s
        fusing = self._pass(_matrix(draft.fc, draft.body), count + 1)
        if draft.is_block:
            biases = (count - 1) * self._pass(_matrix(draft.per_token, draft.body), 1) if draft.per_token else 0
            return overhead + fusing + self._pass(draft.body, count + 1, scored=count) + biases
        # The first pass also gives the draft its keys and values for the verified tokens.
        first, later = self._pass(draft.body, count + 1, scored=1), self._pass(draft.body, 1)
        return count * overhead + fusing + first + (count - 1) * later

    def _prompt_seconds(self, draft: DraftShape | None) -> float:
        """Returns the time to read one prompt. Beside other requests, it shares their read of the weights."""
        shapes = [self.target]
        if draft:  # A block drafter's layers don't run on the prompt.
            shapes += [_matrix(draft.fc, draft.body), *([] if draft.is_block else [draft.body])]
        load, arithmetic_only = self.load, replace(self.rates, bytes_per_s=math.inf, layer_s=0)
        alone, shared = (
            sum(pass_seconds(shape, rates, 1, load.prompt, 0, scored=1) for shape in shapes)
            for rates in (self.rates, arithmetic_only)
        )
        return shared + (alone - shared) / load.requests

    def _pass(self, shape: ModelShape, tokens: float, scored: float | None = None) -> float:
        return pass_seconds(shape, self.rates, self.load.requests, tokens, self.load.context, scored)


def _matrix(parameters: int, like: ModelShape) -> ModelShape:
    return ModelShape(layers=0, dense=parameters, head=0, attention=(), weight_bytes=like.weight_bytes)
