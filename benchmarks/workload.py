"""A corpus with cached features, split for training and validation, and training on it against a clock."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from megatron_ext.recipes.overrides import load_config

from megatron_ext.data.corpus.order import Order
from megatron_ext.data.corpus.stored import TokenCounts
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.errors import require
from megatron_ext.evaluation.acceptance import replay, tally
from megatron_ext.evaluation.held_out import HeldOut
from megatron_ext.evaluation.intervals import Rounds
from megatron_ext.evaluation.unseen import choose_prompts, eval_prompts, trained_in_run
from megatron_ext.features.cache import FeatureCache
from megatron_ext.run.assembly import build_trainer
from megatron_ext.run.corpus import training_corpus
from megatron_ext.run.drafts import initial_draft
from megatron_ext.run.features import feature_source
from megatron_ext.run.resolve import resolve, select_kernels
from megatron_ext.run.session import Session, open_session
from megatron_ext.stages.generate import generate
from megatron_ext.training.feed import feed
from megatron_ext.training.preemption import StopRequest

_VALIDATION_EVERY = 20
_SCHEDULE_TICKS = 1000


@dataclass(frozen=True)
class Point:
    """The state of a run at one look."""

    seconds: float
    tokens: int
    draft: Drafter
    """It goes on training after the look."""


class Workload:
    """A corpus with cached features.

    Every twentieth conversation is held out for tuning. Replaying it is exact if its answer is the target's greedy one.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.spec = session, resolve(session)
        select_kernels(session, self.spec)
        self.kernels = session.config.draft.kernels
        self.corpus = training_corpus(session, partial(generate, session, cached_next=True))
        self.held_out = np.arange(len(self.corpus)) % _VALIDATION_EVERY == 0
        self.members = np.flatnonzero(~self.held_out)
        """The conversations to train on."""

    @cached_property
    def cache(self) -> FeatureCache:
        return cast(FeatureCache, feature_source(self.session, self.corpus, self.spec, epochs=2, reserve=0))

    def new_draft(self) -> Drafter:
        examples, size = [self.corpus[index] for index in self.members.tolist()], self.spec.target_vocab_size
        tokens, mask = (np.concatenate([getattr(one, name) for one in examples]) for name in ("tokens", "mask"))
        counts = TokenCounts(np.bincount(tokens[mask], minlength=size), np.bincount(tokens, minlength=size))
        return initial_draft(self.session, self.spec, counts)

    @cached_property
    def tuning(self) -> list[Transcript]:
        """The held-out conversations."""
        examples = {index: self.corpus[index] for index in np.flatnonzero(self.held_out).tolist()}
        return [
            Transcript(int(example.mask.argmax()), example.tokens.tolist(), [self.cache.fetch([index]).taps[:-1]])
            for index, example in examples.items()
        ]

    @cached_property
    def scoring(self) -> list[Transcript]:
        """The target's answers to `data.eval`, on which nothing is tuned."""
        require(self.session.config.data.eval, "Set data.eval to the prompts to score on.")
        session = self.session
        selection = choose_prompts(session, eval_prompts(session), trained_in_run(session, self.corpus))
        selection.require_some()
        return list(HeldOut(session, selection, self.spec).transcripts())

    def rounds(self, draft: Drafter, answers: Sequence[Transcript], chains: Sequence[int]) -> dict[int, Rounds]:
        replayed = [replay(draft, self.session.embedding_and_head, answer, chains) for answer in answers]
        return {chain: [one[chain] for one in replayed] for chain in chains}

    def acceptance(self, draft: Drafter, answers: Sequence[Transcript]) -> float:
        """For a chain of 3."""
        return tally(itertools.chain(*self.rounds(draft, answers, [3])[3]), 3)["acceptance_length"]

    def train(
        self, seconds: float | None, looks: int = 1, clock: Callable[[], float] = time.perf_counter
    ) -> Iterator[Point]:
        """The real trainer, with its schedule spread over `seconds`, or else over the config's steps.

        Setting it up counts as time, and a look doesn't.
        """
        config, world, draft, _ = self.session.config.train, self.session.world, self.new_draft(), self.cache
        started = clock()
        trainer = build_trainer(self.session, self.corpus, draft, _SCHEDULE_TICKS, epochs=2)
        left_out = np.isin(np.arange(len(self.corpus)), self.members, invert=True)
        order = Order(left_out.astype(int), [1, 0], config.global_batch_size, config.seed)
        global_batches, steps = map(order.global_batch, itertools.count(1)), config.total_steps(order.steps_per_epoch)
        micro_batches = feed(global_batches, trainer.task, self.corpus.lengths, config.micro_batch_tokens, world)
        spent, tokens = clock() - started, 0
        for look in range(1, looks + 1):
            while (done := spent / seconds if seconds else trainer.position.step / steps) < look / looks:
                started = clock()
                trainer.updater.seek(int(_SCHEDULE_TICKS * done))
                tokens += trainer.step(micro_batches).tokens
                torch.get_device_module(world.device).synchronize()
                spent += clock() - started
            yield Point(spent, tokens, draft)


@contextmanager
def open_workload(overrides: Sequence[str]) -> Iterator[Workload]:
    logging.getLogger("megatron_ext").setLevel(logging.ERROR)
    config = load_config(["output_dir=outputs/bench", "features.cache=always", *overrides])
    with open_session(config, StopRequest()) as session:  # There is nothing to save, so a signal may simply end it.
        yield Workload(session)
