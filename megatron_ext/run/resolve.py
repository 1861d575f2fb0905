"""Fills every setting that the user left open. `config.yaml` then says where each value came from.

The method's defaults come first (`defaults.py`). A stored run's values replace those, so that a default can change
without breaking it (`data_limits.py`). The rest follows from the draft that the run starts from, or by `rules.py`.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from megatron_ext.config import Config
from megatron_ext.drafting.config import USUAL_DEPTH, USUAL_DRAFT_TOKENS, DraftConfig
from megatron_ext.drafting.spec import Spec, as_in_loss, block_of, mlp_width, require_fits, require_window_holds
from megatron_ext.errors import require
from megatron_ext.kernels.selection import choose_kernels
from megatron_ext.kernels.trial import Trial
from megatron_ext.methods import method_of_folder
from megatron_ext.run.data_limits import resolve_data
from megatron_ext.run.drafts import (
    SHIPPED,
    SHIPPED_METHOD,
    draft_folder,
    published_spec,
    require_chains_fit,
    training_method,
)
from megatron_ext.run.rules import with_rules
from megatron_ext.run.scale import CorpusSize, Devices, Scale
from megatron_ext.run.session import Session
from megatron_ext.run.vocabulary import with_vocabulary_size
from megatron_ext.target.files import has_only_full_attention, is_hybrid
from megatron_ext.target.size import measure

logger = logging.getLogger(__name__)

_SHAPE = ("taps", "layers", "window", "intermediate_size")
_KEPT_FROM_A_START = ("vocab_size", "fc_norm", "norm_output")


def provisional_spec(session: Session) -> Spec:
    """The draft's shape as far as it is known without a corpus. Its taps are final. It needs no weights."""
    resolve_data(session)
    if session.config.draft.method == SHIPPED_METHOD:
        session.config = session.config.fill({"draft.path": SHIPPED}, "the target's own head")
    config, start, method = session.config, session.config.draft.path, training_method(session)
    plain = {f"draft.{key}": getattr(DraftConfig, key) for key in method.lacks}
    if lacking := {key: value for key, value in plain.items() if config.get(key) != value}:
        logger.warning("A %s draft does without %s.", method.title, " and ".join(lacking))
        session.config = config = config.fill(lacking, f"{method.name}, which lacks it", overrule=True)
    spec = _warm_spec(session, start) if start else method.new_spec(session.files, config.draft)
    require_fits(spec, session.files)
    return spec


def scale_of(session: Session, spec: Spec, corpus: CorpusSize, devices: Devices, is_cached: bool = False) -> Scale:
    files = session.files
    target = files.config.hidden_size, mlp_width(files.config), files.context_length, measure(files)
    if is_hybrid(files.model_config) or not session.config.features.kept_tokens:  # It then reads whole rows.
        corpus = replace(corpus, common_tokens=0, borrowed=())
    is_full = has_only_full_attention(files.model_config)
    return Scale(*target, corpus, devices, is_cached, bool(block_of(spec)), has_only_full_attention=is_full)


def resolve(session: Session, scale: Scale) -> Spec:
    """Settles `session.config`, and returns the shape of the draft to train."""
    before_the_rules = provisional_spec(session)
    session.config = with_rules(session.config, scale, before_the_rules)
    spec, config, start = provisional_spec(session), session.config, session.config.draft.path
    lacks = training_method(session).lacks
    shape = {f"draft.{key}": getattr(spec, key) for key in _SHAPE if hasattr(spec, key) and key not in lacks}
    unset = {key: value for key, value in shape.items() if config.get(key) is None and (start or value is not None)}
    config = config.fill(unset, "draft.path" if start else "the target's shape", overrule=True)
    if start:
        kept = {f"draft.{key}": getattr(spec, key) for key in _KEPT_FROM_A_START if hasattr(spec, key)}
        if not config.is_open("draft.vocab_size"):
            del kept["draft.vocab_size"]
        config = config.fill(kept, "draft.path", overrule=True)
    session.config = with_chain_lengths(config, spec)
    require_window_holds(spec, session.config.draft.guesses, "draft.depth")
    if config.data.eval or config.data.held_out:
        require_chains_fit(session, spec)
    return spec


def with_chain_lengths(config: Config, spec: Spec) -> Config:
    """A block drafter goes as far as its block."""
    block = block_of(spec)
    lengths = {
        "draft.depth": block or USUAL_DEPTH,
        "eval.num_draft_tokens": block or USUAL_DRAFT_TOKENS,
        "eval.longest_chain": max(block or 0, USUAL_DEPTH),
    }
    unset = {key: length for key, length in lengths.items() if config.get(key) is None}
    return config.fill(unset, "the draft's block" if block else "the default", overrule=True)


def select_kernels(session: Session, spec: Spec, gather: Callable[[Trial], list[Trial]] | None = None) -> None:
    """Settles `draft.kernels` by a trial at this draft's sizes. The target takes the same path."""
    config, world = session.config, session.world
    sizes, dtype = as_in_loss(spec, config.draft), getattr(torch, config.precision.dtype_name(world.device.type))
    gather = gather or world.gather
    asked = "auto" if "draft.kernels" in config.filled else config.draft.kernels  # It was settled for an outline.
    with world.watchdog():
        kernels = choose_kernels(asked, sizes, config.draft.loss, dtype, world.device, gather)
    if kernels != config.draft.kernels:
        session.config = config.fill({"draft.kernels": kernels}, "the device", overrule=True)


def _warm_spec(session: Session, name: str) -> Spec:
    config, method = session.config.draft, training_method(session)
    folder = draft_folder(session, name, with_weights=False)
    kind = method_of_folder(folder).name
    require(kind == method.name, f"{name} is no {method.title} draft. Set draft.method={kind}, or draft={kind}.")
    if session.resumed_run:  # An earlier release may have read this draft otherwise, and a run goes on as it began.
        spec, resumed_run = method.read_spec(folder, session.files.layer_count), session.resumed_run.spec
        spec = method.spec_beside(spec, session.files)
        spec = replace(
            spec, **{key: resumed_run[key] for key in ("taps", "depth") if key in resumed_run and hasattr(spec, key)}
        )
    else:
        spec = published_spec(session, name)
    for key in _SHAPE:
        asked, found = getattr(config, key), getattr(spec, key, None)
        require(asked in (None, found), f"draft.{key}={asked}, but {name} has {found}. Set draft.{key}=null.")
    return method.warm_spec(with_vocabulary_size(session, spec), config)
