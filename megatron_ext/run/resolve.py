"""Finds the facts that the draft's settings follow from, and hands them to the functions in `settings/`.

The method's defaults come first. A resumed run's stored values replace those, so that a default can change without
breaking the run. The rest follows from the starting draft, or by rule. `config.yaml` says where each value came from.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from megatron_ext.drafting.spec import Spec, as_in_loss, block_of, mlp_width, require_fits, require_window_holds
from megatron_ext.errors import require
from megatron_ext.kernels.selection import choose_kernels
from megatron_ext.kernels.trial import Trial
from megatron_ext.methods import method_of_folder
from megatron_ext.run.data_limits import resolve_data
from megatron_ext.run.drafts import (
    draft_folder,
    published_spec,
    require_chains_fit,
    training_method,
)
from megatron_ext.run.session import Session
from megatron_ext.run.taps import taps_in_use
from megatron_ext.run.vocabulary import with_vocabulary_size
from megatron_ext.settings.answers import with_answer_length
from megatron_ext.settings.device import with_kernels
from megatron_ext.settings.draft import SHAPE_KEYS, unsupported_values, with_method_limits, with_shape
from megatron_ext.settings.rules import with_rules
from megatron_ext.settings.scale import CorpusSize, Devices, Scale
from megatron_ext.target.files import has_only_full_attention, is_hybrid
from megatron_ext.target.shape import shape_of
from megatron_ext.target.size import measure

logger = logging.getLogger(__name__)


def resolve_inputs(session: Session) -> Session:
    """Returns a session with every setting resolved that can be known before the data is tokenised."""
    session, method = resolve_data(session), training_method(session)
    if unsupported := unsupported_values(session.config, method):
        logger.warning(
            "A %s draft has no use for %s, so the run ignores that.", method.title, " and ".join(unsupported)
        )
    return session.with_config(with_method_limits(session.config, method))


def provisional_spec(session: Session) -> Spec:
    """Returns the draft's shape under the settings so far. Its taps are final. It reads no weights and no data."""
    method = training_method(session)
    session = session.with_config(with_method_limits(session.config, method))
    config = session.config.draft
    if config.path:
        spec = _warm_spec(session, config.path)
    else:
        spec = method.new_spec(session.files, replace(config, taps=config.taps or taps_in_use(session, method)))
    require_fits(spec, session.files)
    return spec


def scale_of(session: Session, spec: Spec, corpus: CorpusSize, devices: Devices, is_cached: bool = False) -> Scale:
    files = session.files
    target = files.config.hidden_size, mlp_width(files.config), files.context_length, measure(files)
    if is_hybrid(files.model_config) or not session.config.features.kept_tokens:  # It then reads whole rows.
        corpus = replace(corpus, common_tokens=0, borrowed=())
    is_full = has_only_full_attention(files.model_config)
    return Scale(*target, shape_of(files, "cuda"), corpus, devices, is_cached, bool(block_of(spec)), is_full)


def resolve_draft(session: Session, scale: Scale) -> tuple[Session, Spec]:
    """Returns a session in which the rules have been applied, and the final shape of the draft to train."""
    session = session.with_config(with_answer_length(session.config, scale.corpus.answers))
    session = session.with_config(with_rules(session.config, scale, provisional_spec(session)))
    spec = provisional_spec(session)
    session = session.with_config(with_shape(session.config, training_method(session), spec))
    require_window_holds(spec, session.config.draft.guesses, "draft.depth")
    if session.config.data.eval or session.config.data.held_out:
        require_chains_fit(session, spec)
    return session, spec


def resolve_kernels(session: Session, spec: Spec, gather: Callable[[Trial], list[Trial]] | None = None) -> Session:
    """Returns a session with `draft.kernels` chosen by a trial at this draft's sizes. The target uses the same."""
    config, world = session.config, session.world
    sizes, dtype = as_in_loss(spec, config.draft), getattr(torch, config.precision.dtype_name(world.device.type))
    gather = gather or world.gather
    asked = "auto" if "draft.kernels" in config.filled else config.draft.kernels  # An earlier trial was provisional.
    with world.watchdog():
        kernels = choose_kernels(asked, sizes, config.draft.token_loss, dtype, world.device, gather)
    return session.with_config(with_kernels(config, kernels))


def _warm_spec(session: Session, name: str) -> Spec:
    config, method = session.config.draft, training_method(session)
    folder = draft_folder(session, name, with_weights=False)
    kind = method_of_folder(folder).name
    require(kind == method.name, f"{name} is not a {method.title} draft. Set draft.method={kind}, or draft={kind}.")
    if session.resumed_run:  # An earlier release may have read this draft otherwise, and a resumed run keeps that.
        spec, resumed_run = method.read_spec(folder, session.files.layer_count), session.resumed_run.spec
        spec = method.spec_beside(spec, session.files)
        spec = replace(
            spec, **{key: resumed_run[key] for key in ("taps", "depth") if key in resumed_run and hasattr(spec, key)}
        )
    else:
        spec = published_spec(session, name)
    for key in SHAPE_KEYS:
        asked, found = getattr(config, key), getattr(spec, key, None)
        require(asked in (None, found), f"draft.{key}={asked}, but {name} has {found}. Set draft.{key}=null.")
    return method.warm_spec(with_vocabulary_size(session, spec), config)
