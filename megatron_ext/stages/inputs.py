"""The draft to train or evaluate: its shape, vocabulary and first weights."""

import logging
from pathlib import Path

import numpy as np
import torch

from megatron_ext.eagle3.draft import Draft
from megatron_ext.eagle3.published import read_draft, read_spec
from megatron_ext.eagle3.spec import DraftSpec, most_frequent, spec_for
from megatron_ext.errors import require
from megatron_ext.stages.session import Session
from megatron_ext.target.files import locate

logger = logging.getLogger(__name__)


def draft_folder(session: Session, name: str) -> Path:
    return session.world.by_leader(lambda _: locate("draft.path", name, None, ["config.json", "model*.safetensors"]))


def draft_spec(session: Session) -> DraftSpec:
    """That of the draft to start from, if there is one."""
    config, files = session.config.draft, session.files
    if config.path is None:
        return spec_for(files, config)
    spec = read_spec(draft_folder(session, config.path), files.config.num_hidden_layers)
    spec.require_fits(files)
    for key in ("taps", "intermediate_size"):
        asked, found = getattr(config, key), getattr(spec, key)
        require(asked in (None, found), f"draft.{key}={asked}, but {config.path} has {found}. Set draft.{key}=null.")
    return spec


def load_draft(session: Session, name: str) -> Draft:
    folder, layers = draft_folder(session, name), session.files.config.num_hidden_layers
    read_spec(folder, layers).require_fits(session.files)
    return read_draft(folder, layers, session.embedding_and_head.embedding)


def initial_draft(session: Session, spec: DraftSpec, counts: np.ndarray) -> Draft:
    """The same on every rank. `counts` says how often each token is supervised."""
    config = session.config
    torch.manual_seed(config.train.seed)
    if config.draft.path is not None:
        logger.info("Starting from %s, and keeping its shape, flags, taps and vocabulary.", config.draft.path)
        return load_draft(session, config.draft.path)
    draft = Draft(spec, torch.from_numpy(most_frequent(counts, spec.vocab_size)))
    if config.draft.head_init == "target":
        head = session.embedding_and_head.head
        with torch.no_grad():
            draft.lm_head.weight.copy_(head.weight[draft.vocabulary.to(head.weight.device)] * head.scale)
    return draft
