"""A corpus with cached features, split for training and validation, and training on it against a clock."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from megatron_ext.recipes.overrides import load_config

from megatron_ext.data.corpus import TokenCounts
from megatron_ext.data.order import Order
from megatron_ext.drafting.acceptance import replay, tally
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.errors import UserError
from megatron_ext.features.cache import FeatureCache
from megatron_ext.stages.assembly import build_trainer
from megatron_ext.stages.cache_features import feature_source
from megatron_ext.stages.corpus import training_corpus
from megatron_ext.stages.drafts import draft_spec, initial_draft, select_kernels
from megatron_ext.stages.session import Session, open_session
from megatron_ext.training.feed import feed

_VALIDATION_EVERY = 20
_SCHEDULE_TICKS = 1000


@dataclass(frozen=True)
class Point:
    """The state of a timed run at one look."""

    seconds: float
    tokens: int
    acceptance: dict[int, float]
    """By the number of draft tokens."""


class Workload:
    """A corpus with cached features.

    Every twentieth conversation is held out. Replaying it is exact if its answer is the target's greedy one.
    """

    def __init__(self, session: Session) -> None:
        spec = draft_spec(session)
        if not isinstance(spec, Eagle3Spec):
            raise UserError("The benchmarks compare EAGLE-3 trainers. Leave draft.method as it is.")
        self.session, self.spec, self.kernels = session, spec, select_kernels(session, spec)
        self.corpus = training_corpus(session)
        cache = feature_source(session, self.corpus, self.spec, epochs=2, reserve=0)
        assert isinstance(cache, FeatureCache)
        self.cache, self.held_out = cache, np.arange(len(self.corpus)) % _VALIDATION_EVERY == 0

    @cached_property
    def counts(self) -> TokenCounts:
        examples, size = [self.corpus[i] for i in np.flatnonzero(~self.held_out).tolist()], self.spec.target_vocab_size
        tokens, mask = (np.concatenate([getattr(one, name) for one in examples]) for name in ("tokens", "mask"))
        return TokenCounts(np.bincount(tokens[mask], minlength=size), np.bincount(tokens, minlength=size))

    def new_draft(self) -> Eagle3Draft:
        return cast(Eagle3Draft, initial_draft(self.session, self.spec, self.counts))

    def acceptance(self, draft: Eagle3Draft, chains: Sequence[int] = (3,)) -> dict[int, float]:
        runs = []
        for index in np.flatnonzero(self.held_out).tolist():
            example = self.corpus[index]
            taps = self.cache.fetch([index]).taps[:-1]
            transcript = Transcript(int(example.mask.argmax()), example.tokens.tolist(), [taps])
            runs.append(replay(draft, self.session.embedding_and_head, transcript, chains))
        return {n: tally((a for one in runs for a in one[n]), n)["acceptance_length"] for n in chains}

    def train_for(
        self,
        seconds: float,
        looks: int = 1,
        chains: Sequence[int] = (3,),
        clock: Callable[[], float] = time.perf_counter,
    ) -> Iterator[Point]:
        """The real trainer, with its schedule spread over `seconds`. Setting it up counts, and a look doesn't."""
        config, world, draft = self.session.config.train, self.session.world, self.new_draft()
        started = clock()
        trainer = build_trainer(self.session, self.corpus, draft, _SCHEDULE_TICKS, epochs=2)
        order = Order(self.held_out.astype(int), [1, 0], config.global_batch_size, config.seed)
        global_batches = map(order.global_batch, itertools.count(1))
        micro_batches = feed(global_batches, trainer.task, self.corpus.lengths, config.micro_batch_tokens, world)
        spent, tokens = clock() - started, 0
        for look in range(1, looks + 1):
            while spent < seconds * look / looks:
                started = clock()
                trainer.engine.seek(int(_SCHEDULE_TICKS * spent / seconds))
                tokens += trainer.step(micro_batches).tokens
                torch.get_device_module(world.device).synchronize()
                spent += clock() - started
            yield Point(spent, tokens, self.acceptance(draft, chains))


@contextmanager
def open_workload(overrides: Sequence[str]) -> Iterator[Workload]:
    logging.getLogger("megatron_ext").setLevel(logging.ERROR)
    config = load_config(["output_dir=outputs/bench", "features.cache=always", *overrides])
    with open_session(config) as session:
        yield Workload(session)
