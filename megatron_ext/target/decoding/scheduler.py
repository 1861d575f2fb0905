"""Continuous batching: decides which requests are in each step, and chooses each one's next token."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from megatron_ext.errors import require
from megatron_ext.target.decoding.requests import Completion, Request, Runner, Stream


class Scheduler:
    """Moves each request from waiting, through its prefill, into a slot.

    A prefill is too varied for a CUDA graph, so it costs the host as much for one prompt as for many.
    Prompts are therefore read in groups, ahead of need, and stand ready for the next free slot.
    """

    def __init__(self, runner: Runner, context: int = sys.maxsize, poll: Callable[[], None] = lambda: None) -> None:
        """An answer also ends when it fills the `context`. `poll` is called before each step, and may raise."""
        self._runner, self._context, self._poll = runner, context, poll
        self._slots = runner.capacity.slots
        self._waiting: deque[Stream] = deque()
        self._ready: deque[Stream] = deque()
        self._running: list[Stream] = []
        self.steps = self.used_slots = self.preemptions = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Frees the cache and the graphs, even if the caller keeps the scheduler for its counts."""
        del self._runner

    @property
    def occupancy(self) -> float:
        """The share of all slots that held a stream, over all steps so far."""
        return self.used_slots / max(self.steps * self._slots, 1)

    def submit(self, request: Request) -> None:
        """Adds a request. A caller may do so between two completions of `run`."""
        self._waiting.append(Stream(request, self._context))

    def run(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Yields each answer as it ends. A request is drawn only shortly before a slot is free for it."""
        source = iter(requests)
        while True:
            self._poll()
            yield from self._fill_slots(source)
            if not self._running:
                return
            self._make_room()
            yield from self._step()

    def _fill_slots(self, source: Iterator[Request]) -> Iterator[Completion]:
        while len(self._running) < self._slots:
            if self._ready:
                self._running.append(self._ready.popleft())
                continue
            wanted = self._runner.wanted(len(self._running))
            for request in islice(source, max(wanted - len(self._waiting), 0)):
                self.submit(request)
            admitted = self._runner.admit(list(islice(self._waiting, wanted)), self._running)
            if not admitted:
                return
            yield from self._prefill([self._waiting.popleft() for _ in admitted])
            self._poll()

    def _prefill(self, streams: list[Stream]) -> Iterator[Completion]:
        each = self._runner.prefill(streams)
        for stream, states in zip(streams, each, strict=True):
            stream.states = [states] if stream.request.with_states else []
        final = torch.stack([states.final[-1] for states in each])
        is_done = self._advance(streams, final.to(self._runner.target.device))
        for stream, done in zip(streams, is_done, strict=True):
            if done:
                yield self._finish(stream)
            else:
                self._ready.append(stream)

    def _step(self) -> Iterator[Completion]:
        streams = self._running
        states = self._runner.step(streams)
        self.steps, self.used_slots = self.steps + 1, self.used_slots + len(streams)
        if any(stream.request.with_states for stream in streams):
            on_host = states.copied_to_host()
            for row, stream in enumerate(streams):
                if stream.request.with_states:  # A view would keep the whole step's states alive.
                    stream.states.append(on_host.at(slice(row, row + 1)).copied_to_host())
        is_done = self._advance(streams, states.final)
        finished = [self._vacate(row) for row in reversed(range(len(is_done))) if is_done[row]]
        yield from map(self._finish, reversed(finished))

    def _advance(self, streams: list[Stream], final: Tensor) -> list[bool]:
        """Gives each stream the token that follows its row of `final`. Returns whether each stream is done."""
        is_done = []
        for stream, token in zip(streams, self._choose(streams, final), strict=True):
            has_all_states = stream.has_ended
            if not stream.has_ended:
                stream.append(token)
            is_done.append(has_all_states or (stream.has_ended and not stream.request.with_states))
        return is_done

    def _choose(self, streams: list[Stream], final: Tensor) -> list[int]:
        by_sampling: dict[int, list[int]] = {}
        for row, stream in enumerate(streams):
            by_sampling.setdefault(id(stream.request.sampling), []).append(row)
        logits, tokens = self._runner.target.head.logits(final[:, None]), dict[int, int]()
        for rows in by_sampling.values():
            own = logits if len(by_sampling) == 1 else logits[rows]
            tokens.update(zip(rows, _sample([streams[row] for row in rows], own), strict=True))
        return [tokens[row] for row in range(len(streams))]

    def _vacate(self, row: int) -> Stream:
        """Removes a running stream. The last one takes its slot, so that the slots in use are always the first."""
        running = self._running
        running[row], running[-1] = running[-1], running[row]
        return running.pop()

    def _finish(self, stream: Stream) -> Completion:
        self._runner.release(stream)
        return stream.completion()

    def _make_room(self) -> None:
        """Preempts the streams with the least work to lose while the cache is full. They are prefilled again later."""
        while not self._runner.make_room(self._running):
            require(
                self._ready or len(self._running) > 1,
                f"An answer has outgrown the {self._runner.capacity.tokens:,} tokens that this device can cache. "
                "Lower generate.max_new_tokens or eval.max_new_tokens, or set engine.python to use several GPUs.",
            )
            shortest = min(range(len(self._running)), key=lambda row: len(self._running[row].tokens))
            stream = self._ready.pop() if self._ready else self._vacate(shortest)
            self._runner.release(stream)
            stream.seen = None
            self._waiting.appendleft(stream)
            self.preemptions += 1


def _sample(streams: list[Stream], logits: Tensor) -> list[int]:
    """Chooses a token for each of some streams that share their sampling. `logits` is [streams, 1, vocabulary]."""
    sampling, generators = streams[0].request.sampling, [stream.generator for stream in streams]
    if sampling.repetition_penalty == 1:
        return sampling.choose(logits, generators)[:, 0].tolist()
    seen = torch.stack([_seen_by(stream, logits) for stream in streams])
    tokens = sampling.choose(logits, generators, seen[:, None])
    for stream, row in zip(streams, seen.scatter_(1, tokens, True), strict=True):
        stream.seen = row
    return tokens[:, 0].tolist()


def _seen_by(stream: Stream, logits: Tensor) -> Tensor:
    if stream.seen is not None:
        return stream.seen
    seen = torch.zeros(logits.shape[-1], dtype=torch.bool, device=logits.device)
    return seen.index_fill_(0, torch.tensor(stream.tokens, device=logits.device), True)
