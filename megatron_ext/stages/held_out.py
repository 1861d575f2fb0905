"""Evaluation during training.

The target answers the evaluation prompts once, and its taps are kept. Greedy answers don't depend on the draft, so
replaying them gives the acceptance length of the moment without the target's layers.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_ext.drafting.acceptance import replay, tally
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.evaluation.prompts import Selection
from megatron_ext.features.checked import load_checked, save_checked
from megatron_ext.files import DamagedFile, digest
from megatron_ext.stages.evaluate import my_batches
from megatron_ext.stages.session import Session
from megatron_ext.stages.teacher import transcriber
from megatron_ext.target.decoding import Sampling

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Part of the folder's name. Version 1 had no checksums, and such answers are made again."""
SCORE = "eval_acceptance_length"


class HeldOut:
    """The target's greedy answers to the evaluation prompts, on disk."""

    def __init__(self, session: Session, selection: Selection, spec: Spec) -> None:
        prompts = selection.prompts
        self._session, self._prompts, self._seen = session, prompts, selection.seen_included
        config, world = session.config, session.world
        model = [
            session.states_digest,
            spec.taps,
            str(session.embedding_and_head.embedding.dtype),
            sorted(session.stop_ids),
        ]
        key = digest([FORMAT_VERSION, model, [prompt.tokens for prompt in prompts], config.eval.max_new_tokens])
        self._folder = config.cache_folder / f"held-out-{key}"
        self.scored_by = digest([key, config.eval.guesses])
        """Names all but the draft that a score depends on."""
        lacking = [index for index in range(world.rank, len(prompts), world.size) if not self._is_whole(index)]
        missing = {index for share in world.gather(lacking) for index in share}
        if missing:
            self._answer(spec, missing)

    def measure(self, draft: Drafter) -> dict[str, Any]:
        """On every rank, with the same draft."""
        session, world = self._session, self._session.world
        count, rounds = session.config.eval.guesses, []
        for transcript in self.transcripts():
            rounds += replay(draft, session.embedding_and_head, transcript, [count])[count]
        counted = tally((accepted for share in world.gather(rounds) for accepted in share), count)
        return {f"eval_{key}": value for key, value in counted.items()} | {"eval_seen_included": self._seen}

    def transcripts(self) -> Iterator[Transcript]:
        """This rank's share."""
        for index in range(self._session.world.rank, len(self._prompts), self._session.world.size):
            stored = load_checked(self._path(index))
            yield Transcript(len(self._prompts[index].tokens), stored["tokens"].tolist(), [stored["taps"]])

    def _answer(self, spec: Spec, missing: set[int]) -> None:
        session, world, transcribe = self._session, self._session.world, transcriber(self._session, spec.taps)
        sampling = Sampling(session.config.eval.max_new_tokens, session.stop_ids)
        with world.together() as poll:
            for batch in filter(missing.intersection, my_batches(session, self._prompts)):
                with world.watchdog():
                    found = transcribe([self._prompts[index].tokens for index in batch], sampling, batch)
                    for index, transcript in zip(batch, found, strict=True):
                        if world.leads or not session.shards_target:
                            self._store(index, transcript)
                poll()

    def _store(self, index: int, transcript: Transcript) -> None:
        save_checked(self._path(index), {"tokens": torch.tensor(transcript.tokens), "taps": torch.cat(transcript.taps)})

    def _is_whole(self, index: int) -> bool:
        try:
            return self._path(index).exists() and bool(load_checked(self._path(index)))
        except DamagedFile:
            logger.warning("%s is damaged, and is made again.", self._path(index))
            return False

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"
