"""Times a run's ending before its first step, so that training can stop in time for it."""

import time
from collections.abc import Sequence

import torch

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.evaluation.answers import counted
from megatron_ext.evaluation.held_out import HeldOut
from megatron_ext.evaluation.prompts import Prompt
from megatron_ext.files import scratch_beside
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.drafts import training_method
from megatron_ext.run.session import Session
from megatron_ext.target.served import ServedTarget

_EXPORTS = 4
"""The last checkpoint is three times as large as the draft, and both are written, hashed and read again."""
_REPLAYED = 3
_MARGIN = 1.5


@progress("timing an export, for train.minutes")
def export_s(session: Session, draft: Drafter) -> float:
    """Returns the seconds that the last save and the export will take. `draft` is on the host."""

    def export(_: object) -> float:
        started = time.monotonic()
        with scratch_beside(session.folder.draft) as scratch:
            training_method(session).export(draft, scratch, torch.float32, ServedTarget.of(session.files))
        return time.monotonic() - started

    return _EXPORTS * session.world.by_leader(export)


@progress("timing an evaluation, for train.minutes")
def evaluation_s(session: Session, draft: Drafter, prompts: Sequence[Prompt], temperatures: Sequence[float]) -> float:
    """Has the target answer the prompts now. Returns the time that replaying all the answers will take."""
    answers = [HeldOut(session, prompts, draft.spec, temperature) for temperature in temperatures]
    started, share = time.monotonic(), answers[0].share
    tried = list(zip(share[:_REPLAYED], answers[0].transcripts(), strict=False))
    for index, transcript in tried:
        counted(session, draft, prompts[index], transcript)
    tokens = sum(len(transcript.answer) for _, transcript in tried)
    most_tokens = len(answers) * len(share) * session.config.eval.max_new_tokens
    return _MARGIN * max(session.world.gather((time.monotonic() - started) * most_tokens / max(tokens, 1)))
