"""Describes a draft as an engine runs it, for the estimate of its speed-up."""

import torch

from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.spec import DecoderSpec, Spec
from megatron_ext.hardware.roofline import Attention, ModelShape
from megatron_ext.hardware.rounds import DraftShape


def draft_shape(draft: Drafter, itemsize: float) -> DraftShape:
    """Returns the draft's shape, if each of its parameters has `itemsize` bytes."""
    spec, read = draft.spec, draft.weights_read()
    head = spec.vocab_size * spec.hidden_size
    # An MTP head's `fc` takes its own state too, so it runs in every pass.
    fc = len(spec.taps) * spec.hidden_size**2 if isinstance(spec, DecoderSpec) else 0
    experts = sum(weight.numel() for name, weight in draft.named_parameters() if ".experts." in name)
    idle = sum(weight.numel() for weight in draft.parameters()) + head - read if experts else 0
    layers, cached_bytes = getattr(spec, "layers", 1), 2 * spec.kv_heads * spec.head_dim * itemsize
    body = ModelShape(
        layers=layers,
        dense=read - head - fc - (experts - idle),
        head=head,
        attention=(Attention(spec.heads * spec.head_dim, cached_bytes, getattr(spec, "window", None)),) * layers,
        experts=experts,
        chosen_fraction=1 - idle / experts if experts else 0.0,
        weight_bytes=itemsize,
        head_bytes=itemsize,
    )
    further = draft.passes(2) - draft.passes(1)
    return DraftShape(body, fc, is_block=further < 1, per_token=round(further * read) if further < 1 else 0)


def draft_shape_of(draft_type: type[Drafter], spec: Spec, itemsize: float) -> DraftShape:
    """Returns the shape of a draft that doesn't exist yet. It allocates no weights."""
    with torch.device("meta"):
        return draft_shape(draft_type(spec, torch.arange(spec.vocab_size)), itemsize)
