"""Evaluation without the target's layers: during training, and at the end of a run that has to end in time.

The target answers the evaluation prompts once, and its auxiliary hidden states are stored. Its answers don't
depend on the draft, so replaying them gives any draft's acceptance length.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.evaluation.acceptance import replay, tally
from megatron_ext.evaluation.answers import Answer, counted, from_all_ranks, requests_for, transcribe
from megatron_ext.evaluation.prompts import Prompt, Selection
from megatron_ext.features.checked import load_checked, save_checked
from megatron_ext.files import DamagedFile, digest
from megatron_ext.run.drafts import draft_from, training_method
from megatron_ext.run.session import Session
from megatron_ext.target.decoding import Sampling
from megatron_ext.training.loop import Evaluation
from megatron_ext.training.trainer import Trainer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""The version is part of the folder's name. Version 1 had no checksums, so its answers are generated again."""


def evaluation_in_training(session: Session, selection: Selection, draft: Drafter, steps: int) -> Evaluation | None:
    every = session.config.eval.every
    if not selection.prompts or every is None or every > steps:
        if session.config.train.patience:
            logger.warning("train.patience has no effect, as nothing is evaluated within the %d steps.", steps)
        return None
    held_out = HeldOut(session, selection.prompts, draft.spec)

    def run(trainer: Trainer) -> dict[str, Any]:
        dtype = session.embedding_and_head.embedding.dtype
        weights = {name: weight.to(dtype) for name, weight in trainer.updater.whole_weights()}
        measured = held_out.measure(draft_from(training_method(session), draft.spec, draft.vocabulary, weights))
        return measured | {"eval_seen_included": selection.seen_included}

    return Evaluation(every, run, "eval_acceptance_length", held_out.scored_by)


def replayed_answers(session: Session, draft: Drafter, prompts: Sequence[Prompt], temperature: float) -> list[Answer]:
    """Like `answer_prompts`, but replays the stored answers."""
    held_out = HeldOut(session, prompts, draft.spec, temperature)
    share = zip(held_out.share, held_out.transcripts(), strict=True)
    with session.world.together():
        mine = {index: counted(session, draft, prompts[index], transcript) for index, transcript in share}
    return from_all_ranks(session, mine)


class HeldOut:
    """The target's answers to the evaluation prompts, on disk."""

    def __init__(self, session: Session, prompts: Sequence[Prompt], spec: Spec, temperature: float = 0.0) -> None:
        self._session, self._prompts = session, prompts
        config, world = session.config, session.world
        self.share = range(world.rank, len(prompts), world.size)
        self._sampling = Sampling(config.eval.max_new_tokens, session.stop_ids, temperature)
        self._beyond = config.eval.chain_lengths[-1] if config.train.minutes else 0
        """The tokens past each answer's end, with which a final figure counts the last round as an engine does."""
        dtype = str(session.embedding_and_head.embedding.dtype)
        model: list[Any] = [session.states_digest, spec.taps, dtype, sorted(session.stop_ids)]
        if self._beyond or temperature:
            model.append([self._beyond, temperature, config.train.seed if temperature else None])
        if any(prompt.images for prompt in prompts) and session.chat.images:
            model.append(session.chat.images.fingerprint)
        key = digest([FORMAT_VERSION, model, [prompt.key for prompt in prompts], config.eval.max_new_tokens])
        self._folder = config.cache_folder / f"held-out-{key}"
        self.scored_by = digest([key, config.eval.guesses])
        """A digest of everything that a score depends on, except the draft."""
        lacking = [index for index in self.share if not self._is_whole(index)]
        if any(world.gather(lacking)):  # The batch decides an answer's rounding, so all are made again together.
            self._answer(spec)

    def measure(self, draft: Drafter) -> dict[str, Any]:
        """Returns the draft's acceptance figures. Every rank calls this with the same draft."""
        session, world = self._session, self._session.world
        count, rounds = session.config.eval.guesses, []
        for transcript in self.transcripts():
            rounds += replay(draft, session.embedding_and_head, transcript, [count])[count]
        figures = tally((accepted for share in world.gather(rounds) for accepted in share), count)
        return {f"eval_{key}": value for key, value in figures.items()}

    def transcripts(self) -> Iterator[Transcript]:
        """Yields this rank's share of the stored answers."""
        for index in self.share:
            stored = load_checked(self._path(index))
            tokens, prompt = stored["tokens"].tolist(), len(self._prompts[index].tokens)
            yield Transcript(prompt, tokens, [stored["taps"]], len(tokens) - prompt - self._beyond)

    def _answer(self, spec: Spec) -> None:
        requests = requests_for(self._session, self._prompts, self._sampling, self._beyond)
        transcribe(self._session, requests, spec.taps, self._store, "answering evaluation prompt")

    def _store(self, index: int, transcript: Transcript) -> None:
        if self._session.world.leads or not self._session.backend.reader.is_sharded:
            tensors = {"tokens": torch.tensor(transcript.tokens), "taps": torch.cat(transcript.aux_hidden_states)}
            save_checked(self._path(index), tensors)

    def _is_whole(self, index: int) -> bool:
        try:
            return self._path(index).exists() and bool(load_checked(self._path(index)))
        except DamagedFile:
            logger.warning("%s is damaged, and is made again.", self._path(index))
            return False

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"
