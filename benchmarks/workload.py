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
from megatron_ext.run.resolve import provisional_spec, resolve_draft, resolve_inputs, resolve_kernels, scale_of
from megatron_ext.run.session import Session, open_session
from megatron_ext.settings import budget
from megatron_ext.settings.overriding import overridden
from megatron_ext.settings.rules import schedule_steps
from megatron_ext.settings.scale import CorpusSize, Devices
from megatron_ext.training.feed import feed
from megatron_ext.training.preemption import StopRequest

PLAIN_DRAFT = [
    *("draft.fc_norm=false", "draft.norm_output=false", "draft.attention_init=random", "draft.chain_top_k=null"),
    *("draft.window=null", "draft.freeze_head=false", "draft.loss_vocab_size=null"),
]
"""The settings with which the peers train EAGLE-3."""


@dataclass(frozen=True)
class Point:
    """A finished run."""

    seconds: float
    tokens: int
    draft: Drafter


class Workload:
    """A corpus with cached features.

    What `data.held_out` keeps from training, and from the start's fit, is for tuning. Replaying a conversation is exact
    if its answer is the target's greedy one.
    """

    def __init__(self, session: Session, fraction: float) -> None:
        """Prepares to train on this `fraction` of the conversations that are not held out."""
        world, prompts = session.world, session.config.data.eval
        # A run with `data.eval` holds nothing out, and a benchmark needs both.
        session = resolve_inputs(session.with_config(overridden(session.config, {"data.eval": None})))
        self.corpus = corpus = training_corpus(session, cached_next=True)
        session = session.with_config(overridden(session.config, {"data.eval": prompts}))
        others = np.random.default_rng(0).permutation(corpus.trained)
        self.members = rows = np.sort(others[: round(fraction * len(others))])
        """The conversations to train on."""
        corpus.trained = rows  # The start is fitted on these alone.
        size = CorpusSize(corpus.lengths[rows], corpus.supervised[rows], np.ones(len(rows)))
        devices = Devices.here(world.device.type, world.size)
        self._scale = scale_of(session, provisional_spec(session), size, devices, is_cached=True)
        session, self.spec = resolve_draft(session, self._scale)
        self.session = resolve_kernels(session, self.spec)
        self.kernels = self.session.config.draft.kernels

    @cached_property
    def cache(self) -> FeatureCache:
        return cast(FeatureCache, feature_source(self.session, self.corpus, self.spec, reused=True, reserve=0))

    def new_draft(self) -> Drafter:
        examples, size = [self.corpus[index] for index in self.members.tolist()], self.spec.target_vocab_size
        tokens, mask = (np.concatenate([getattr(one, name) for one in examples]) for name in ("tokens", "mask"))
        counts = TokenCounts(np.bincount(tokens[mask], minlength=size), np.bincount(tokens, minlength=size))
        return initial_draft(self.session, self.spec, counts)

    @cached_property
    def tuning(self) -> list[Transcript]:
        """The held-out conversations."""
        examples = {index: self.corpus[index] for index in np.flatnonzero(self.corpus.sources < 0).tolist()}
        require(examples, "No conversation is held out to tune on. Raise data.held_out.")
        return [
            Transcript(
                int(example.mask.argmax()), example.tokens.tolist(), [self.cache.fetch([index]).aux_hidden_states[:-1]]
            )
            for index, example in examples.items()
        ]

    @cached_property
    def scoring(self) -> list[Transcript]:
        """The target's answers to `data.eval`, on which nothing is tuned."""
        require(self.session.config.data.eval, "Set data.eval to the prompts to score on.")
        session = self.session
        selection = choose_prompts(session, eval_prompts(session), trained_in_run(session, self.corpus))
        selection.require_some()
        return list(HeldOut(session, selection.prompts, self.spec).transcripts())

    def rounds(self, draft: Drafter, answers: Sequence[Transcript], chains: Sequence[int]) -> dict[int, Rounds]:
        replayed = [replay(draft, self.session.embedding_and_head, answer, chains) for answer in answers]
        return {chain: [one[chain] for one in replayed] for chain in chains}

    def acceptance(self, draft: Drafter, answers: Sequence[Transcript]) -> float:
        """Returns the acceptance length with 3 draft tokens."""
        return tally(itertools.chain(*self.rounds(draft, answers, [3])[3]), 3)["acceptance_length"]

    def train(self, seconds: float | None, clock: Callable[[], float] = time.perf_counter) -> Point:
        """Runs the real trainer, with its schedule spread over `seconds` or the config's steps.

        Set-up counts as time.
        """
        config, world, draft, _ = self.session.config, self.session.world, self.new_draft(), self.cache
        left_out = np.isin(np.arange(len(self.corpus)), self.members, invert=True)
        order = Order(left_out.astype(int), [1, 0], config.train.global_batch_size, config.train.seed)
        steps, started = schedule_steps(config, self._scale, order.steps_per_epoch), clock()
        trainer = build_trainer(self.session, self.corpus, draft, steps, reuses_features=True)
        global_batches = map(order.global_batch, itertools.count(1))
        micro_batches = feed(global_batches, trainer.task, self.corpus.lengths, config.train.micro_batch_tokens, world)
        set_up, tokens, done = clock() - started, 0, 0.0
        while done < 1:
            trainer.updater.seek(steps * done)
            tokens += trainer.step(micro_batches).tokens
            torch.get_device_module(world.device).synchronize()
            step, spent = trainer.position.step, clock() - started - set_up
            done = spent / max(seconds - set_up, 1e-9) if seconds else step / steps
            if seconds and done * (step + 1) / step > 1:  # Another step would overrun.
                break
        return Point(clock() - started, tokens, draft)


@contextmanager
def open_workload(overrides: Sequence[str], seconds: float | None = None, fraction: float = 1.0) -> Iterator[Workload]:
    """Yields a workload whose open settings are those of a run that has `seconds` for training."""
    logging.getLogger("megatron_ext").setLevel(logging.ERROR)
    minutes = [f"train.minutes={seconds / 60 / budget.TRAINING}"] if seconds else []
    ours = ["output_dir=outputs/bench", "features.cache=always", "eval.max_prompts=null", *minutes]
    config = load_config([*ours, *overrides])
    with open_session(config, StopRequest()) as session:  # There is nothing to save, so a signal may simply end it.
        yield Workload(session, fraction)
