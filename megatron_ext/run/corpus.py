"""The tokenised conversations that training and feature caching start from."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.data.config import Source
from megatron_ext.data.corpus.files import Manifest, read_checked
from megatron_ext.data.corpus.prepare import corpus_folders, prepare_corpus
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.records import source_digest
from megatron_ext.errors import UserError, require
from megatron_ext.files import DamagedFile, digest
from megatron_ext.generation.sampling import FROM_THE_MODEL
from megatron_ext.locks import locked
from megatron_ext.parallel.world import Poll
from megatron_ext.run.data_limits import is_too_small_to_split, resolve_data
from megatron_ext.run.generation import generate_conversations
from megatron_ext.run.record import RunRecord
from megatron_ext.run.session import Session
from megatron_ext.settings.data import without_held_out

logger = logging.getLogger(__name__)

_SHAPE_ANSWERS = ("num_prompts", "max_new_tokens", "max_prompt_tokens", "temperature", "top_p", *FROM_THE_MODEL)


def training_corpus(session: Session, cached_next: bool, deadline: float = math.inf) -> Corpus:
    """Returns the corpus. The target first answers `generate.prompts` or, with no data at all, prompts of its own.

    The session's data settings must be resolved. `generate_conversations` explains the other arguments.
    """
    if kept := _corpus_without_its_file(session):
        return kept
    if session.config.trains_on_generated:
        logger.info("The target writes conversations to train on (see the generate keys).")
        generate_conversations(session, cached_next, deadline)
    return tokenised(session)


def tokenised(session: Session) -> Corpus:
    """Returns the corpus of the training sources. If it is too small to split, it holds nothing out."""
    session = resolve_data(session)
    corpus = _tokenised(session)
    if is_too_small_to_split(session, corpus.manifest):
        return _tokenised(session.with_config(without_held_out(session.config)))
    return corpus


@contextmanager
def temporary_corpus(session: Session, sources: list[Source], poll: Poll) -> Iterator[Corpus]:
    """Yields a corpus of these sources, for one rank to inspect. Nothing of it is kept."""
    with TemporaryDirectory() as scratch:
        yield Corpus(prepare_corpus(sources, session.chat, session.config.data, Path(scratch), poll))


def corpus_to_evaluate_on(session: Session) -> Path | None:
    """Returns the folder of the run's own corpus, or else of `data.train`'s."""
    resumed_run, cache = session.resumed_run, session.config.cache_folder
    if resumed_run and (folder := session.world.by_leader(lambda _: stored_corpus(cache, resumed_run))):
        return folder
    return tokenised(session).folder if session.config.data.train else None


def _tokenised(session: Session) -> Corpus:
    """Returns the corpus.

    A resumed run keeps the tokens that it was trained on, even if this release would make others.
    """
    config, chat, world, resumed_run = session.config, session.chat, session.world, session.resumed_run
    sources, cache = config.training_sources(), config.cache_folder
    folder, *by_older_rules = world.by_leader(lambda _: corpus_folders(sources, chat, config.data, cache))
    if resumed_run and (kept := _kept(session, by_older_rules, resumed_run, "An earlier release made them")):
        return kept
    if world.by_leader(lambda _: _fingerprint(folder)):  # Then no lock is taken, so the cache may be read-only.
        with suppress(DamagedFile):  # Preparing it reports the damage, and repairs it.
            return Corpus(folder, world)

    def prepare(poll: Poll) -> Path:
        try:
            with locked(cache / "lock", wait=poll):
                return prepare_corpus(sources, chat, config.data, cache, poll)
        except UserError as error:
            if resumed_run and not stored_corpus(cache, resumed_run):
                gone = f"The tokens that the run began with are gone from {cache}."
                raise UserError(f"{error} {gone} {session.folder.way_on_from_draft()}") from error
            raise

    return Corpus(world.by_leader(prepare), world)


def generation_digest(session: Session) -> str | None:
    """Returns a digest of the prompts and settings that the corpus is generated from, or None if it isn't generated."""
    config = session.config
    if not config.trains_on_generated:
        return None
    prompts = [source_digest(source, config.digests_folder) for source in config.given_sources()]
    settings = {key: value for key, value in asdict(config.generate).items() if key in _SHAPE_ANSWERS}
    return digest([prompts, settings, session.chat.fingerprint, config.data.max_length])


def stored_corpus(cache: Path, record: RunRecord) -> Path | None:
    return next((folder for folder in sorted(cache.glob("corpus-*")) if _is_corpus_of(record, folder)), None)


def _corpus_without_its_file(session: Session) -> Corpus | None:
    """Returns the stored tokens of a run whose generated file was deleted, if it would generate the same file again."""
    config, world, resumed_run, _ = session.config, session.world, session.resumed_run, session.chat
    if not resumed_run or config.answered_sources() or world.by_leader(lambda _: config.generated_file.exists()):
        return None
    if resumed_run.origin:
        is_same = resumed_run.origin.generation_digest == world.by_leader(lambda _: generation_digest(session))
    else:
        is_same = resumed_run.data.names == [config.generated_file.name]
    require(
        is_same,
        f"{session.folder.checkpoints} is from another run: it trained on {', '.join(resumed_run.data.names)}, and "
        "not on "
        "the answers that these prompts and settings give. Choose a new output_dir.",
    )
    folders = world.by_leader(lambda _: sorted(config.cache_folder.glob("corpus-*")))
    return _kept(session, folders, resumed_run, f"{config.generated_file} is gone")


def _kept(session: Session, folders: list[Path], resumed_run: RunRecord, why: str) -> Corpus | None:
    """Returns the corpus in `folders` that the run was trained on, if it is intact."""

    def is_it(folder: Path) -> bool:
        return _is_corpus_of(resumed_run, folder) and read_checked(folder).fingerprint is not None

    folder = session.world.by_leader(lambda _: next(filter(is_it, folders), None))
    if folder is None:
        return None
    logger.warning("The run keeps the tokens that it began with, in %s. %s, so don't delete them.", folder, why)
    return Corpus(folder, session.world)


def _is_corpus_of(record: RunRecord, folder: Path) -> bool:
    has_its_tokens = _fingerprint(folder) == record.data.digest
    return has_its_tokens and Manifest.read(folder).held_out_fraction == record.data.held_out


def _fingerprint(folder: Path) -> str | None:
    """Returns the corpus's fingerprint, or None if it is unfinished or damaged.

    Preparing it again reports any damage.
    """
    with suppress(ValueError, LookupError, TypeError):
        return Manifest.read(folder).fingerprint
    return None
