"""The interface of a back end, which reads the target's hidden states and has it write answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from megatron_ext.config import Config
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.features.captured import Captured
from megatron_ext.features.fidelity import Fidelity
from megatron_ext.features.source import FeatureSource
from megatron_ext.generation.dialogue import Dialogue
from megatron_ext.generation.journal import WEIGHTS, WRITER
from megatron_ext.generation.limits import Limits
from megatron_ext.generation.sampling import Samplings
from megatron_ext.parallel.world import Poll, World
from megatron_ext.target.decoding import Request, Sampling
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.files import TargetFiles


class Host(Protocol):
    """The parts of a session that a back end needs."""

    @property
    def config(self) -> Config: ...

    @property
    def world(self) -> World: ...

    @property
    def stack(self) -> ExitStack: ...

    @property
    def engine_logs(self) -> Path: ...

    @property
    def files(self) -> TargetFiles: ...

    @property
    def chat(self) -> ChatFormat: ...

    @property
    def embedding_and_head(self) -> EmbeddingAndHead: ...

    @property
    def target_digest(self) -> str: ...

    def shared[T](self, kind: type[T]) -> T: ...


Transcriber = Callable[[Sequence[Request], Poll], Generator[tuple[int, Transcript]]]
"""A function that answers this rank's requests, and yields each one's index and transcript as it ends."""


class Answerer(Protocol):
    """Yields each dialogue once the target has answered all its turns."""

    def finish(self, batches: Iterable[list[Dialogue]], poll: Poll) -> Generator[Dialogue]: ...


@dataclass(frozen=True)
class Generation:
    """One call of `generate`."""

    samplings: Samplings
    limits: Limits
    pending: int
    """The number of prompts still to answer."""
    taps: list[int]
    captured: Captured | None
    """The store for the hidden states of the layers in `taps`, if any are wanted."""
    has_images: bool = False


class Part:
    """The base class of readers and writers. Every rank makes the same calls."""

    loads_layers = False
    """True if the ranks hold the target's layers."""
    is_sharded = False
    """True if the ranks hold one copy between them, so that all must take part in each pass."""
    flags = ""
    """The flags in `engine.args` that may change a result."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def release(self) -> None:
        """Gives the devices' memory back."""


class Reader(Part, ABC):
    """Gives hidden states, for training and for evaluation."""

    is_users = False
    """True if the states come from servers that we didn't start, whose settings we can't know."""

    def check(self) -> None:
        """Refuses what can't work, before any weights are read."""

    @abstractmethod
    def features(self, corpus: Corpus, taps: Sequence[int], beside_training: bool, fp8: bool = False) -> FeatureSource:
        """Returns a source of live features. Only a reader that `loads_layers` is asked for `fp8`."""

    def fp8_comparison(self, corpus: Corpus, taps: Sequence[int]) -> Callable[[], Fidelity]:
        """Loads the target. Returns a function that compares its FP8 pass with the exact one, on this rank alone."""
        raise NotImplementedError

    @abstractmethod
    def transcriber(self, taps: Sequence[int], requests: Sequence[Request]) -> Transcriber:
        """Makes the target ready for `requests`, which are those of all ranks. They all have the same sampling."""


class Writer(Part, ABC):
    """Answers the prompts of `generate`."""

    may_refuse = True
    """True if the writer may turn down a prompt, and answer it another time."""

    @property
    def ranks_at_work(self) -> int:
        """The number of ranks, from rank 0 up, that each get answers of their own."""
        return 1 if self.is_sharded else self.host.world.size

    def description(self) -> dict[str, Any]:
        """Returns what the answers depend on, besides their prompts and the sampling."""
        dtype = self.host.files.dtype_name(self.host.world.device.type)
        computation = {"target.dtype": dtype, "engine.args": self.flags}
        return {WRITER: "the run itself", **computation, WEIGHTS: self.host.target_digest}

    def can_capture(self, answers: Sampling, writes_prompts: bool) -> bool:
        """Returns True if the writer can keep the states that it computes."""
        return False

    def my_batches(self, pending: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
        """Yields this rank's batches of the `pending` prompts. A rank takes its next batch when it has room for it."""
        one_each: Any = pending[:, None]
        return self.host.world.deal(one_each)

    @abstractmethod
    def answerer(self, generation: Generation) -> Answerer: ...


@dataclass(frozen=True)
class TargetBackend:
    """The reader and the writer of the target. Unless the user has servers, they are one object."""

    reader: Reader
    writer: Writer
