"""Finds out which prompts a draft was trained on, and chooses the evaluation's among the others."""

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.data.corpus.held_out import read_held_out
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.errors import require
from megatron_ext.evaluation.measurements import Measurement, Subject
from megatron_ext.evaluation.prompts import Prompt, Selection, answerable, read_eval_prompts, select
from megatron_ext.evaluation.trained_prompts import TrainedPrompts
from megatron_ext.files import digest
from megatron_ext.monitoring.progress import progress
from megatron_ext.run.corpus import corpus_to_evaluate_on, stored_corpus
from megatron_ext.run.drafts import draft_digest, draft_folder
from megatron_ext.run.folder import TRAINED_PROMPTS, RunFolder
from megatron_ext.run.record import newest_record
from megatron_ext.run.session import Session

_DRAWN_FROM = 16
"""The sample is drawn from this many times `eval.max_prompts`, which is enough to keep each group's proportion."""


@progress("reading the evaluation prompts")
def eval_prompts(session: Session) -> list[Prompt]:
    """Returns every prompt of `data.eval` that the target has room to answer."""
    config, chat = session.config, session.chat
    if not config.data.eval:
        return []
    by_leader, by_file = session.world.by_leader, config.eval.by_file
    return _answerable(session, by_leader(lambda _: read_eval_prompts(chat, config.data, config.cache_folder, by_file)))


def held_out_prompts(session: Session, corpus: Path) -> list[Prompt]:
    """Returns the prompts of the corpus's held-out conversations, or a fair sample of them if they are very many."""
    most = session.config.eval.max_prompts
    stored = session.world.by_leader(lambda _: list(read_held_out(corpus, most and _DRAWN_FROM * most)))
    return _answerable(session, [Prompt(*prompt) for prompt in stored]) if stored else []


def unseen_prompts(session: Session, draft: str) -> Selection:
    """Selects prompts that the draft was not trained on, from `data.eval` or else from the held-out conversations."""
    prompts = eval_prompts(session)
    if not prompts and (corpus := corpus_to_evaluate_on(session)):
        prompts = held_out_prompts(session, corpus)
    require(
        prompts,
        "data.eval is not set, and no conversation is held out. Give the prompts to evaluate on, as in "
        "data.eval=bundled:eval.",
    )
    selection = choose_prompts(session, prompts, trained_before(session, draft))
    selection.require_some()
    return selection


def _answerable(session: Session, prompts: Sequence[Prompt]) -> list[Prompt]:
    return answerable(prompts, session.chat.context_length, session.config.eval)


def header(session: Session, draft: str, selection: Selection) -> Measurement:
    """Returns the fields that every measurement begins with: its draft, its target and its prompts."""
    folder = draft_folder(session, draft)
    subject = Subject(session.world.by_leader(lambda _: draft_digest(folder)), session.target_digest)
    return subject.header(draft, session.files.name) | selection.facts()


@progress("listing the prompts that are trained on")
def trained_in_run(session: Session, corpus: Corpus) -> TrainedPrompts:
    """Returns the corpus's prompts, and those of the draft that the run starts from."""
    trained, start = TrainedPrompts.of(corpus, _chat_digest(session), session.world), session.config.draft.path
    return trained | trained_before(session, start) if start else trained


def trained_before(session: Session, draft: str) -> TrainedPrompts:
    """Returns the prompts that an exported draft was trained on, which are stored in its run's folder."""
    folder = draft_folder(session, draft)
    return session.world.by_leader(lambda _: _beside(folder))


def choose_prompts(session: Session, prompts: Sequence[Prompt], trained: TrainedPrompts) -> Selection:
    """Selects the prompts to measure on. A comparison leaves out those that either draft was trained on."""
    config = session.config.eval
    if config.baseline:
        trained = trained.with_hashes_of(trained_before(session, config.baseline))
    return select(prompts, trained, _chat_digest(session), config)


def _beside(draft: Path) -> TrainedPrompts:
    """Reads the prompts that are stored beside a draft.

    An earlier release stored none. Its corpus has them, though not those of a draft that it started from.
    """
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
    """Returns a digest of the chat format.

    Another template, or another day in a dated one, gives a prompt other tokens.
    """
    return digest([session.chat.fingerprint, session.chat.circumstances])
