"""A request to the decoder, its state while it is answered, and the interface of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.data.chat.images import Images
from megatron_ext.target.decoding.sampling import Sampling
from megatron_ext.target.model import States, Target


@dataclass(frozen=True)
class Request:
    """A prompt to answer. The answer depends on the seed, and not on the other requests in the batch."""

    index: int
    """The caller's number for the request."""
    prompt: Sequence[int]
    sampling: Sampling
    seed: int
    images: Images = ()
    with_states: bool = False
    """True to keep the hidden states. The request then runs one more step, to get its last token's states."""
    beyond: int = 0
    """The number of tokens to write past the answer's end."""


@dataclass(frozen=True)
class Completion:
    """The answer to a request."""

    request: Request
    tokens: list[int]
    """The answer, with its stop token."""
    beyond: list[int]
    states: States | None
    """The hidden states of the prompt, the answer and the tokens beyond it, on the host."""


class Stream:
    """A request that is being answered. The target has read all its tokens but the last."""

    def __init__(self, request: Request, context: int) -> None:
        self.request, self.tokens = request, list(request.prompt)
        self.longest = min(len(self.tokens) + request.sampling.max_new_tokens + request.beyond, context)
        """The number of tokens at which the stream ends, unless a stop token comes first."""
        self.generator = torch.Generator().manual_seed(request.seed)
        self.seen: Tensor | None = None
        """[vocabulary]: which tokens the stream holds. Only a repetition penalty needs this."""
        self.states: list[States] = []
        self.has_ended = False
        self._answer_end: int | None = None

    def append(self, token: int) -> None:
        request = self.request
        self.tokens.append(token)
        written = len(self.tokens) - len(request.prompt)
        if not self._answer_end and (token in request.sampling.stop_ids or written == request.sampling.max_new_tokens):
            self._answer_end = len(self.tokens)
            self.longest = min(self.longest, self._answer_end + request.beyond)
        self.has_ended = len(self.tokens) >= self.longest

    def states_to_keep(self, padded: States, row: int) -> States:
        """Copies the stream's row of a prefill to the host: all its states if it keeps them, and else only the last."""
        wanted = len(self.tokens) if self.request.with_states else 1
        return padded.at(row, slice(-wanted, None)).copied_to_host()

    def completion(self) -> Completion:
        start, end = len(self.request.prompt), self._answer_end or len(self.tokens)
        states = States.joined(self.states) if self.states else None
        return Completion(self.request, self.tokens[start:end], self.tokens[end:], states)


@dataclass(frozen=True)
class Capacity:
    """The limits on what a decoder holds at once."""

    slots: int
    """The most streams in one step."""
    tokens: int
    """The size of the KV cache, for all streams together."""
    longest: int
    """The most tokens that one stream can reach."""


class Runner(ABC):
    """Holds the streams' KV cache, and runs the target on them."""

    def __init__(self, target: Target, capacity: Capacity) -> None:
        self.target, self.capacity = target, capacity

    @abstractmethod
    def wanted(self, running: int) -> int:
        """Returns how many prompts the next prefill could take, while this many streams run."""

    @abstractmethod
    def admit(self, waiting: list[Stream], running: list[Stream]) -> list[Stream]:
        """Returns the first of the waiting streams that the cache has room for. If none runs, that is at least one."""

    @abstractmethod
    def prefill(self, streams: list[Stream]) -> list[States]:
        """Reads all the tokens of each stream. Returns what `states_to_keep` gives for each."""

    @abstractmethod
    def step(self, streams: list[Stream]) -> States:
        """Reads the last token of each stream. Returns [streams, ...], which the next step may overwrite.

        A stream keeps its place in the list from step to step, or moves towards the front.
        """

    def make_room(self, streams: list[Stream]) -> bool:
        """Reserves the cache for the streams' next step. Returns False if the cache is full."""
        return True

    def release(self, stream: Stream) -> None:  # noqa: B027
        """Frees the stream's part of the cache."""
