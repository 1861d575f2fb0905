"""The draft to train or evaluate: its method, shape, vocabulary and first weights."""

import logging
from pathlib import Path

import torch

from megatron_ext.data.corpus.stored import TokenCounts
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec, as_in_loss, require_fits, require_window_holds
from megatron_ext.drafting.vocabulary import most_frequent
from megatron_ext.errors import UserError
from megatron_ext.files import digest, file_digest
from megatron_ext.methods import METHODS, SHIPPED, SHIPPED_METHOD, AnyMethod, method_of_folder
from megatron_ext.monitoring.progress import progress
from megatron_ext.publishing.config_keys import require_known_keys
from megatron_ext.publishing.launch_lines import no_line
from megatron_ext.run.session import Session
from megatron_ext.run.vocabulary import with_vocabulary
from megatron_ext.target.hub import INDEX, Source, weights_in
from megatron_ext.target.served import ServedTarget

logger = logging.getLogger(__name__)


def training_method(session: Session) -> AnyMethod:
    return METHODS[session.config.draft.method]()


def shipped_head(session: Session) -> str | None:
    """Returns `SHIPPED` if the target has a readable MTP head. If it has an unreadable one, this logs why."""
    files = session.files
    try:
        if not session.world.by_leader(lambda _: METHODS[SHIPPED_METHOD]().is_in(files)):
            return None
        draft_folder(session, SHIPPED, with_weights=not session.config.dry_run)
    except UserError as error:
        logger.warning("No draft is compared with the target's own MTP head, which an engine may serve: %s", error)
        return None
    return SHIPPED


def published_spec(session: Session, name: str) -> Spec:
    """Returns the spec of an exported or published draft, if its keys are all known and it fits the target."""
    folder = draft_folder(session, name, with_weights=False)
    method = method_of_folder(folder)
    spec = method.read_spec(folder, session.files.layer_count)
    if method.config_keys is not None:
        require_known_keys(folder, method.config_keys)
    require_fits(spec, session.files)
    return method.spec_beside(spec, session.files)


def warn_of_missing_lines(session: Session, spec: Spec, *engines: str) -> None:
    """Warns before training if any of the `engines` can't serve this draft, with the reason that the card will give."""
    target, count = ServedTarget.of(session.files), session.config.eval.guesses
    for line in training_method(session).serve_commands(spec, target, "draft", count):
        if any(line.startswith(no_line(engine, "")) for engine in engines):
            logger.warning("This draft will have no launch line for %s", line.removeprefix("# "))


def require_chains_fit(session: Session, spec: Spec) -> None:
    require_window_holds(spec, session.config.eval.guesses, "eval.num_draft_tokens")
    require_window_holds(spec, session.config.eval.chain_lengths[-1], "eval.longest_chain")


@progress("loading a draft")
def load_draft(session: Session, name: str) -> Drafter:
    """Loads an exported or published draft of any method, as vLLM would serve it."""
    spec = published_spec(session, name)
    method, draft = _read(session, name)
    draft = method.draft_beside(draft, spec, session.files)
    if copies := _copies_in(draft):
        logger.info("%s has its own %s, unlike the target's. That is used, as in vLLM but not in SGLang.", name, copies)
    return draft


def _read(session: Session, name: str) -> tuple[AnyMethod, Drafter]:
    folder, layers = draft_folder(session, name), session.files.layer_count
    method, frozen = method_of_folder(folder), session.embedding_and_head
    return method, method.read(folder, layers, frozen.embedding, frozen.head.weight)


def _copies_in(draft: Drafter) -> str:
    copies = {"embedding": draft.brought_embedding, "head": draft.brought_head}
    return " and ".join(name for name, copy in copies.items() if copy is not None)


@progress("building the draft")
def initial_draft(session: Session, spec: Spec, counts: TokenCounts) -> Drafter:
    """Returns the draft with its initial weights, which are the same on every rank."""
    config = session.config.draft
    torch.manual_seed(session.config.train.seed)
    if config.path is None:
        draft = _new_draft(session, spec, counts)
    else:
        logger.info("Starting from %s, and keeping its shape, flags and taps.", config.path)
        method, draft = _read(session, config.path)
        if copies := _copies_in(draft):
            logger.info("The starting draft has its own %s, but training uses the target's.", copies)
        draft = with_vocabulary(session, draft, spec, counts.supervised)
        draft = method.draft_beside(draft, spec, session.files)
        draft.brought_embedding = draft.brought_head = None
    if (size := as_in_loss(spec, config).vocab_size) < spec.vocab_size:
        draft.loss_rows = torch.from_numpy(most_frequent(counts.supervised[draft.vocabulary.numpy()], size))
    return draft


def _new_draft(session: Session, spec: Spec, counts: TokenCounts) -> Drafter:
    config, method, frozen = session.config, training_method(session), session.embedding_and_head
    spec = method.spec_for_data(spec, counts.anywhere, frozen.embedding)
    draft = method.draft_type(spec, torch.from_numpy(most_frequent(counts.supervised, spec.vocab_size)))
    if draft.lm_head and config.draft.head_init == "target":
        head = frozen.head
        with torch.no_grad():
            draft.lm_head.weight.copy_(head.weight[draft.vocabulary.to(head.weight.device)] * head.scale)
    return draft


def draft_from(method: AnyMethod, spec: Spec, vocabulary: torch.Tensor, weights: dict[str, torch.Tensor]) -> Drafter:
    """Builds a draft from `weights`, which are named as in the `Objective` and so as in a checkpoint."""
    own = {name.removeprefix("draft."): weight for name, weight in weights.items() if name.startswith("draft.")}
    return method.draft_type.from_weights(spec, vocabulary, own)


def draft_digest(folder: Path) -> str:
    """Returns a digest of an exported draft's weight files."""
    return digest([file_digest(path) for path in weights_in(folder)])


def draft_folder(session: Session, name: str, with_weights: bool = True) -> Path:
    """Returns the folder of a named draft.

    Without `with_weights`, it may be that of a whole model that holds the draft.
    """
    files = session.files if name == SHIPPED else None
    key = next((key for key in ("draft.path", "eval.baseline") if session.config.get(key) == name), "eval.draft")
    source = files.source if files else Source(key, name)
    cache, layers = session.config.cache_folder, session.files.layer_count

    def find(_: object) -> Path:
        folder = files.folder if files else source.locate(["config.json", INDEX])
        if files:
            METHODS[SHIPPED_METHOD]().new_spec(files, session.config.draft)  # It refuses a target with no such head.
        return method_of_folder(folder).fetch(source, cache, layers) if with_weights else folder

    return session.world.by_leader(find)
