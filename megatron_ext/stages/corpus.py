"""The tokenised conversations that training and feature caching start from."""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from megatron_ext.config import Config
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.corpus_files import Manifest, read_checked
from megatron_ext.data.prepare import corpus_folder, prepare_corpus, version_1_folder
from megatron_ext.errors import UserError
from megatron_ext.files import DamagedFile, read_json
from megatron_ext.locks import locked
from megatron_ext.parallel.world import Poll
from megatron_ext.stages.generate import generate
from megatron_ext.stages.run_folder import DATA_KEY, way_on_from_draft
from megatron_ext.stages.session import Session

logger = logging.getLogger(__name__)


def training_corpus(session: Session, cached_next: bool = False) -> Corpus:
    """With no `data.train`, the target writes it first. `cached_next` says that its features will be cached."""
    return _corpus(session, partial(generate, session, cached_next) if session.config.trains_on_generated else None)


def tokenised(session: Session) -> Corpus:
    """As `training_corpus`, but the target writes nothing, so its weights aren't needed."""
    return _corpus(session, generating=None)


def _corpus(session: Session, generating: Callable[[], Path] | None) -> Corpus:
    """A run that has begun goes on with the tokens that it was trained on, even if this release would make others."""
    config, world, _ = session.config, session.world, session.chat
    begun = world.by_leader(lambda _: _trained_on(config.folder))
    stored = world.by_leader(lambda _: _stored(config.cache_folder, begun)) if begun else {}
    if orphaned := world.by_leader(lambda _: _whole(stored) if _lost_its_generated_file(config) else None):
        return _keep(session, orphaned, f"{config.generated_file} is gone.")
    kept = world.by_leader(lambda _: _whole(_of_version_1(session, stored)))
    try:
        corpus = _prepared(session, generating)
    except UserError as error:
        if kept:
            return _keep(session, kept, f"Its data would now be refused: {error}")
        if begun and not stored:
            gone = f"The tokens that the run began with are gone from {config.cache_folder}."
            raise UserError(f"{error} {gone} {way_on_from_draft(config.folder)}") from error
        raise
    if kept and corpus.manifest.fingerprint != begun:
        return _keep(session, kept, "Its data would now give other tokens: those that a server reads and writes.")
    return corpus


def _prepared(session: Session, generating: Callable[[], Path] | None) -> Corpus:
    config, chat, world = session.config, session.chat, session.world
    if generating:
        logger.info("With no data.train of yours, the target writes the conversations (see the generate keys).")
        generating()
    sources = config.training_sources()

    def prepare(poll: Poll) -> Path:
        with locked(config.cache_folder / "lock", wait=poll):
            return prepare_corpus(sources, chat, config.data, config.cache_folder, poll)

    folder = world.by_leader(lambda _: corpus_folder(sources, chat, config.data, config.cache_folder))
    if world.by_leader(lambda _: _is_finished(folder)):  # Then no lock is taken, so the cache may be read-only.
        with suppress(DamagedFile):  # Preparing it names the damage, and mends it.
            return Corpus(folder, world)
    return Corpus(world.by_leader(prepare), world)


def _is_finished(folder: Path) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return Manifest.read(folder).fingerprint is not None
    return False


def _trained_on(run: Path) -> str | None:
    """The fingerprint of the corpus that the run's checkpoints name."""
    for path in sorted(run.glob("checkpoints/step-*/manifest.json"), reverse=True):
        with suppress(ValueError, LookupError, TypeError):  # Resuming names a damaged checkpoint, and passes it by.
            return re.findall(r"\((\w+)\)", read_json(path)["identity"][DATA_KEY])[-1]
    return None


def _stored(cache: Path, fingerprint: str) -> dict[Path, int]:
    """The corpora that have the fingerprint, and their format's version."""
    found = {}
    for folder in sorted(cache.glob("corpus-*")):
        with suppress(ValueError, LookupError, TypeError):  # If it is this run's, preparing it names the damage.
            if (manifest := Manifest.read(folder)).fingerprint == fingerprint:
                found[folder] = manifest.version
    return found


def _whole(folders: Iterable[Path]) -> Path | None:
    return next((folder for folder in folders if read_checked(folder).fingerprint), None)


def _lost_its_generated_file(config: Config) -> bool:
    return config.trains_on_generated and not config.generated_file.exists()


def _of_version_1(session: Session, stored: dict[Path, int]) -> list[Path]:
    """The one, if any, that was made by version 1's rules from the very data and settings that the run has now."""
    config = session.config
    if 1 not in stored.values() or _lost_its_generated_file(config):
        return []
    folder = version_1_folder(config.training_sources(), session.chat, config.data, config.cache_folder)
    return [folder] if folder in stored else []


def _keep(session: Session, folder: Path, why: str) -> Corpus:
    logger.warning(
        "The run keeps the tokens that it began with, in %s, and can't resume without them. %s A new output_dir "
        "starts afresh, or from this run's draft with draft.path.",
        folder,
        why,
    )
    return Corpus(folder, session.world)
