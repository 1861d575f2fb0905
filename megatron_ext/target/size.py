"""Counts a target's parameters, from its config alone."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from megatron_ext.kernels.fp8 import ALIGNMENT
from megatron_ext.target.embedding_and_head import decoder_of
from megatron_ext.target.files import TargetFiles, attention_layers, head_dim_of, is_indexed, layer_count

_ROUTERS = ("gate", "router")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_LEAST_SHAPE_RATIO = 16
"""A projection this many times narrower than the hidden state stays exact: it is cheap, and a gate's errors matter."""


@dataclass(frozen=True)
class TargetSize:
    """The counts of a target's parameters and layers."""

    total: int
    embedding_and_head: int
    """The parameters of the embedding and the head."""
    head: int
    active: int
    """The layers' parameters that one token passes through. A mixture of experts uses fewer than all."""
    layers: int
    attention_width: int
    """The widths of all layers' queries, added up."""
    takes_our_attention: bool
    has_sinks: bool
    quantisable: int = 0
    """The parameters that `target.fp8` keeps a second copy of."""
    experts: int = 0
    """The parameters of all routed experts."""
    active_experts: int = 0
    """The part of `active` that is in routed experts."""

    def flops(self, lengths: list[int], labelled: int) -> float:
        """Returns the FLOPs of reading conversations of these lengths, and of the head at `labelled` positions."""
        attention = 2 * self.attention_width * sum(length**2 for length in lengths)
        return float(2 * self.active * sum(lengths) + attention + 2 * self.head * labelled)


def experts_per_token(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0


def worth_quantising(decoder: Any) -> list[nn.Linear]:
    """Returns the layers that get an FP8 copy. Routers, stacked experts, the embedding and the head stay exact."""
    least = decoder.config.hidden_size / _LEAST_SHAPE_RATIO
    return [
        layer
        for name, layer in decoder.named_modules()
        if type(layer) is nn.Linear
        and name.rpartition(".")[2] not in _ROUTERS
        and all(size >= least and size % ALIGNMENT == 0 for size in layer.weight.shape)
    ]


@functools.lru_cache(maxsize=1)  # Sizing a job asks many times, and a large model takes a second to build.
def measure(files: TargetFiles) -> TargetSize:
    with torch.device("meta"), files.loading("config"):
        model = files.auto_class.from_config(files.model_config, trust_remote_code=files.settings.trust_remote_code)
    return size_of(model)


def size_of(model: Any) -> TargetSize:
    config = model.config.get_text_config()
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    embedding_and_head = sum(weight.numel() for weight in {head, embedding})
    total = sum(parameter.numel() for parameter in model.parameters())
    text = {name: weight.numel() for name, weight in decoder_of(model).named_parameters() if weight is not embedding}
    experts = sum(size for name, size in text.items() if ".experts." in name)
    count = next(filter(None, (getattr(config, key, None) for key in _EXPERT_COUNTS)), None)
    idle = round(experts * (1 - experts_per_token(config) / count)) if experts and count else 0
    width = sum(layer.num_attention_heads * head_dim_of(layer) for layer in attention_layers(config).values())
    return TargetSize(
        total=total,
        embedding_and_head=embedding_and_head,
        head=head.numel(),
        active=sum(text.values()) - idle,
        layers=layer_count(config),
        attention_width=width,
        takes_our_attention=model._can_set_attn_implementation() and not is_indexed(config),
        has_sinks=any(name.endswith(".sinks") for name in text),
        quantisable=sum(layer.weight.numel() for layer in worth_quantising(decoder_of(model))),
        experts=experts,
        active_experts=experts - idle,
    )
