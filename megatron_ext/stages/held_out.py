"""Evaluation during training.

The target answers the evaluation prompts once, and its taps are kept. Greedy answers don't depend on the draft, so
replaying them gives the acceptance length of the moment without the target's layers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from megatron_ext.data.prompts import Prompt
from megatron_ext.drafting.acceptance import replay, tally
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec
from megatron_ext.drafting.speculation import Transcript, transcribe
from megatron_ext.files import digest, staging
from megatron_ext.stages.evaluate import my_batches
from megatron_ext.stages.session import Session
from megatron_ext.target.decoding import Sampling

FORMAT_VERSION = 1
SCORE = "eval_acceptance_length"


class HeldOut:
    """The target's greedy answers to the evaluation prompts, on disk."""

    def __init__(self, session: Session, prompts: Sequence[Prompt], spec: Spec) -> None:
        self._session, self._prompts = session, prompts
        config, world = session.config, session.world
        model = [
            session.target_fingerprint,
            spec.taps,
            str(session.embedding_and_head.embedding.dtype),
            sorted(session.stop_ids),
        ]
        key = digest([FORMAT_VERSION, model, [prompt.tokens for prompt in prompts], config.eval.max_new_tokens])
        self._folder = config.cache_folder / f"held-out-{key}"
        missing = world.by_leader(lambda _: {index for index in range(len(prompts)) if not self._path(index).exists()})
        if missing:
            self._answer(spec, missing)

    def measure(self, draft: Drafter) -> dict[str, Any]:
        """On every rank, with the same draft."""
        session, world = self._session, self._session.world
        count, rounds = session.config.eval.num_draft_tokens, []
        for index in range(world.rank, len(self._prompts), world.size):
            stored = load_file(self._path(index))
            transcript = Transcript(len(self._prompts[index].tokens), stored["tokens"].tolist(), [stored["taps"]])
            rounds += replay(draft, session.embedding_and_head.embedding, transcript, [count])[count]
        counted = tally((accepted for share in world.gather(rounds) for accepted in share), count)
        return {f"eval_{key}": value for key, value in counted.items()}

    def _answer(self, spec: Spec, missing: set[int]) -> None:
        session, world, target = self._session, self._session.world, self._session.target(spec.taps)
        sampling = Sampling(session.config.eval.max_new_tokens, session.stop_ids)
        with world.together() as poll:
            for batch in filter(missing.intersection, my_batches(session, self._prompts)):
                with world.watchdog():
                    found = transcribe(target, [self._prompts[index].tokens for index in batch], sampling, batch)
                    for index, transcript in zip(batch, found, strict=True):
                        if world.leads or not session.shards_target:
                            self._store(index, transcript)
                poll()

    def _store(self, index: int, transcript: Transcript) -> None:
        with staging(self._path(index)) as staged:
            staged.write_bytes(save({"tokens": torch.tensor(transcript.tokens), "taps": torch.cat(transcript.taps)}))

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"
