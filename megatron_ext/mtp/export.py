"""Writes the head's folder, which vLLM serves beside the untouched target, and checks it."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_ext.mtp.families import text_part
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.published import read_draft
from megatron_ext.mtp.spec import MtpSpec
from megatron_ext.mtp.tensors import to_tensors
from megatron_ext.publishing.folders import require_same_draft, writing_draft
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

_FP8_ROUNDING = 2**-4
"""The largest relative error that FP8's 3 bits of mantissa can cause in a matrix."""


def export_draft(draft: MtpDraft, folder: Path, dtype: torch.dtype) -> None:
    """Writes the head. The folder appears only if the written head equals this one, and decodes as it unrolls."""
    with writing_draft(to_tensors(draft, dtype), engine_config(draft.spec), folder) as staged:
        check_export(draft, dtype, staged)


def engine_config(spec: MtpSpec) -> dict[str, Any]:
    """Returns the target's config, corrected to say that there is a head and how it is quantised."""
    config = copy.deepcopy(spec.config)
    text_part(config)[spec.family.count_key] = 1
    if not spec.fp8:
        for part in (config, text_part(config)):
            part.pop("quantization_config", None)
    return config


@torch.no_grad()
def check_export(draft: MtpDraft, dtype: torch.dtype, folder: Path, context: int = 12, depth: int = 3) -> None:
    """Compares our unroll with decoding by transformers' layer, on random inputs, so it needs no target."""
    loaded, hidden, length = read_draft(folder), draft.spec.hidden_size, context + depth
    embedding, states = torch.randn(2, length, hidden, generator=torch.Generator().manual_seed(0))
    frozen = EmbeddingAndHead(embedding, Head(embedding), final_norm=lambda last: last)
    aux_hidden_states = torch.cat([embedding, states], 1)[:, -len(draft.spec.taps) * hidden :]
    (expected,) = loaded.unrolled(frozen, np.arange(length), aux_hidden_states, np.array([context - 1]), depth)

    read, found = states[:context], []
    for _ in range(depth):
        outputs = loaded(embedding[1 : len(read) + 1], read)
        found.append(outputs[-1])
        read = torch.cat([read, outputs[-1:]])
    is_described_alike = replace(loaded.spec, config={}) == replace(draft.spec, config={})
    require_same_draft(torch.stack(found), expected[0], is_described_alike and _has_same_weights(loaded, draft, dtype))


def _has_same_weights(loaded: MtpDraft, draft: MtpDraft, dtype: torch.dtype) -> bool:
    def is_same(name: str, trained: torch.Tensor) -> bool:
        found = loaded.get_parameter(name)
        if name in draft.spec.fp8:
            return bool(torch.dist(found, trained) <= _FP8_ROUNDING * trained.norm())
        return torch.equal(found, trained.to(dtype).float())

    return all(is_same(name, weight.cpu().float()) for name, weight in draft.state_dict().items())
