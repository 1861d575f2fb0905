"""Measures a draft's acceptance length on prompts that it was not trained on."""

from typing import Any

from megatron_ext.evaluation.measure import evaluate_draft
from megatron_ext.evaluation.subjects import draft_to_measure, resolve_answer_length, resolve_baseline
from megatron_ext.evaluation.unseen import unseen_prompts
from megatron_ext.run.folder import EVALUATION
from megatron_ext.run.session import Session


def evaluate(session: Session) -> dict[str, Any]:
    """Returns what it writes to `eval.json`."""
    session.claim("evaluate", EVALUATION)
    session.backend.reader.check()
    name = draft_to_measure(session)
    session = resolve_baseline(resolve_answer_length(session, name), name)
    return evaluate_draft(session, name, unseen_prompts(session, name))
