"""Finds out which prompts a draft was trained on, and chooses the evaluation's among the others."""

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.evaluation.measurements import Measurement, Subject
from megatron_ext.evaluation.prompts import Prompt, Selection, read_eval_prompts, select
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.files import digest
from megatron_ext.run.corpus import stored_corpus
from megatron_ext.run.drafts import draft_digest, draft_folder
from megatron_ext.run.folder import TRAINED_PROMPTS, RunFolder
from megatron_ext.run.record import newest_record
from megatron_ext.run.session import Session


def eval_prompts(session: Session) -> list[Prompt]:
    """All that `data.eval` has."""
    config, chat = session.config, session.chat
    return session.world.by_leader(lambda _: read_eval_prompts(chat, config.data)) if config.data.eval else []


def unseen_prompts(session: Session, draft: str) -> Selection:
    selection = choose_prompts(session, eval_prompts(session), trained_before(session, draft))
    selection.require_some()
    return selection


def header(session: Session, draft: str, selection: Selection) -> Measurement:
    """What every measurement begins with: its draft, its target and its prompts."""
    folder = draft_folder(session, draft)
    subject = Subject(session.world.by_leader(lambda _: draft_digest(folder)), session.target_digest)
    return subject.header(draft, session.files.name) | selection.facts()


def trained_in_run(session: Session, corpus: Corpus) -> TrainedPrompts:
    """The corpus's prompts, and those of the draft that the run starts from."""
    trained, start = TrainedPrompts.of(corpus, _chat_digest(session), session.world), session.config.draft.path
    return trained | trained_before(session, start) if start else trained


def trained_before(session: Session, draft: str, key: str = "draft.path") -> TrainedPrompts:
    """Those of an exported draft, which its run's folder has."""
    folder = draft_folder(session, draft, key)
    return session.world.by_leader(lambda _: _beside(folder))


def choose_prompts(session: Session, prompts: Sequence[Prompt], trained: TrainedPrompts) -> Selection:
    """A comparison leaves out what either draft was trained on."""
    config = session.config.eval
    if config.baseline:
        trained = trained.with_hashes_of(trained_before(session, config.baseline, "eval.baseline"))
    return select(prompts, trained, _chat_digest(session), config)


def _beside(draft: Path) -> TrainedPrompts:
    """An earlier release stored no prompts. Its corpus has them, though not those of a draft that it started from."""
    exported = draft_digest(draft)
    runs = [RunFolder(place.parent) for place in (draft.absolute(), draft.resolve())]  # Either may be a link.
    for run in runs:
        if trained := TrainedPrompts.load(run / TRAINED_PROMPTS, exported):
            return trained
    for run in runs:
        record = newest_record(run) if run.draft.resolve() == draft.resolve() else None
        if record and (corpus := stored_corpus(run.cache, record)):
            return TrainedPrompts.of(Corpus(corpus), chat_digest="")
    return TrainedPrompts.unknown()


def _chat_digest(session: Session) -> str:
    """Another template, or another day in a dated one, gives the same prompt other tokens."""
    return digest([session.chat.fingerprint, session.chat.circumstances])
