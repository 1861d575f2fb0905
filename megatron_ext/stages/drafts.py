"""The draft to train or evaluate: its method, shape, vocabulary and first weights."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from megatron_ext.data.corpus import TokenCounts
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import Spec, as_in_loss, require_fits, require_window_holds
from megatron_ext.drafting.vocabulary import most_frequent
from megatron_ext.errors import require
from megatron_ext.kernels.selection import choose_kernels
from megatron_ext.methods import METHODS, AnyMethod, method_of_folder
from megatron_ext.stages.session import Session
from megatron_ext.target.files import locate
from megatron_ext.training.checkpoint import Checkpoints, Damaged

logger = logging.getLogger(__name__)


def training_method(session: Session) -> AnyMethod:
    return METHODS[session.config.draft.method]()


def draft_spec(session: Session) -> Spec:
    """That of the draft to start from, if there is one. It needs no weights."""
    config, files, method = session.config.draft, session.files, training_method(session)
    if config.path is None:
        spec = method.new_spec(files, config)
    else:
        folder = draft_folder(session, config.path, with_weights=False)
        kind = method_of_folder(folder).name
        require(
            kind == method.name, f"{config.path} is no {method.title} draft. Set draft.method={kind}, or draft={kind}."
        )
        spec = method.warm_spec(method.read_spec(folder, files.config.num_hidden_layers), config)
        # An earlier release may have read this draft's taps otherwise, and a run goes on with those it began with.
        if taps := session.world.by_leader(lambda _: _taps_so_far(session)):
            spec = replace(spec, taps=taps)
        for key in ("taps", "layers", "window", "intermediate_size"):
            asked, found = getattr(config, key), getattr(spec, key, None)
            problem = f"draft.{key}={asked}, but {config.path} has {found}. Set draft.{key}=null."
            require(asked in (None, found), problem)
    require_fits(spec, files)
    require_window_holds(spec, config.depth, "draft.depth")
    if session.config.data.eval:
        require_chains_fit(session, spec)
    return spec


def require_chains_fit(session: Session, spec: Spec) -> None:
    for key in ("num_draft_tokens", "longest_chain"):
        require_window_holds(spec, getattr(session.config.eval, key), f"eval.{key}")


def _taps_so_far(session: Session) -> list[int] | None:
    for checkpoint in Checkpoints(session.config.folder / "checkpoints").all():
        with suppress(Damaged):  # Resuming names it.
            return checkpoint.manifest["spec"]["taps"]
    return None


def select_kernels(session: Session, spec: Spec) -> str:
    """Settles `draft.kernels` by a trial at this draft's sizes. The target takes the same path."""
    config, world, sizes = session.config, session.world, as_in_loss(spec, session.config.draft)
    dtype = getattr(torch, config.precision.dtype_name(world.device.type))
    with world.watchdog():
        kernels = choose_kernels(config.draft.kernels, sizes, config.draft.loss, dtype, world.device, world.gather)
    session.kernels = kernels
    return kernels


def load_draft(session: Session, name: str) -> Drafter:
    """An exported or published draft, of whichever method it is."""
    folder, layers = draft_folder(session, name), session.files.config.num_hidden_layers
    method = method_of_folder(folder)
    require_fits(method.read_spec(folder, layers), session.files)
    frozen = session.embedding_and_head
    return method.read(folder, layers, frozen.embedding, frozen.head.weight)


def initial_draft(session: Session, spec: Spec, counts: TokenCounts) -> Drafter:
    """The same on every rank."""
    config = session.config.draft
    torch.manual_seed(session.config.train.seed)
    if config.path is None:
        draft = _new_draft(session, spec, counts)
    else:
        logger.info("Starting from %s, and keeping its shape, flags, taps and vocabulary.", config.path)
        draft = load_draft(session, config.path)
        draft.spec = spec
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
    """`weights` has the names that they have in the `Objective`, and so in a checkpoint."""
    own = {name.removeprefix("draft."): weight for name, weight in weights.items() if name.startswith("draft.")}
    return method.draft_type.from_weights(spec, vocabulary, own)


def draft_folder(session: Session, name: str, key: str = "draft.path", with_weights: bool = True) -> Path:
    patterns = ["config.json", *(["model*.safetensors"] if with_weights else [])]
    return session.world.by_leader(lambda _: locate(key, name, None, patterns))
