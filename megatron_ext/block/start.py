"""Initialises a block drafter so that it can already read the newest hidden states and copy from its context.

A slot begins as a bare embedding, so all that the target knows must come through attention. Left at random, a draft
spends a short run finding the context's last row. Here the context is given these coordinates by regression:

    a constant | its token's code | the next token's code | a summary: the main components of the target's next state

Heads that match the constant on RoPE's fast dimensions attend a fixed distance back, and each group of them brings one
slice of the summary into the slot. One group of DSpark's matches the anchor's code, and brings what followed it.
Only weights are set, so the export is an ordinary draft.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_ext.block.model import BlockDraft
from megatron_ext.drafting.fitting import Codes, LeastSquares, Transitions, embedded, fit_logit_map, slow_and_fast, unit
from megatron_ext.kernels.paths import TORCH
from megatron_ext.target.embedding_and_head import EmbeddingAndHead

_SIGNAL = 1.5
"""The size of the planted signal in a query or a key. Their norms undo it, but a larger one outlasts more updates."""
_SHARPNESS = 1.4
_COPY_BOOST = 19.0
_LEFT_RANDOM = 0.1


@dataclass(frozen=True)
class _Group:
    """The weights of one key-value head, and of the query heads that read it."""

    queries: Tensor
    """The query weights, [heads, head_dim, hidden]."""
    keys: Tensor
    values: Tensor
    """The keys' and the values' weights are both [head_dim, hidden]."""
    outputs: Tensor
    """The output weights, [hidden, heads, head_dim]."""

    @classmethod
    def of(cls, attention: Any, group: int, groups: int) -> "_Group":
        head_dim, hidden = len(attention.k_norm.weight), attention.o_proj.out_features
        attention.q_norm.weight.fill_(_SHARPNESS)
        attention.k_norm.weight.fill_(_SHARPNESS)
        return cls(
            attention.q_proj.weight.view(groups, -1, head_dim, hidden)[group].mul_(_LEFT_RANDOM),
            attention.k_proj.weight.view(groups, head_dim, hidden)[group].mul_(_LEFT_RANDOM),
            attention.v_proj.weight.view(groups, head_dim, hidden)[group].zero_(),
            attention.o_proj.weight.view(hidden, groups, -1, head_dim)[:, group].mul_(3 * _LEFT_RANDOM),
        )

    def read(self, coordinates: Tensor) -> None:
        self.values[torch.arange(len(coordinates)), coordinates] = 1.0


@torch.no_grad()
def fit_start(draft: BlockDraft, frozen: EmbeddingAndHead, sample: Transitions) -> None:
    """Sets the weights of a new draft, which must be on the embedding's device."""
    spec, embedding = draft.spec, frozen.embedding
    rows = (torch.arange(spec.vocab_size) if draft.loss_rows is None else draft.loss_rows).to(embedding.device)
    codes = Codes(embedding, torch.cat([sample.tokens[::2], draft.vocabulary[rows]]))
    slow, _ = slow_and_fast(draft.rotary.frequencies, sample.typical_length, spec.hidden_size // 4)
    name, value = codes.new(len(slow)), codes.new(min(spec.head_dim, spec.hidden_size // 4))
    places = torch.arange(spec.hidden_size).tensor_split([1, 1 + len(slow), 1 + len(slow) + value.shape[1]])
    constant, of_name, of_value, of_summary = places

    groups = [(layer, group) for layer in range(spec.layers) for group in range(spec.kv_heads)]
    # DFlash's anchor slot predicts nothing. DFlash 2 hands the anchor to the next slot, in `selector_start.py`.
    copies = (spec.anchor_predicts or spec.conv_kernel_size > 1) and len(groups) > 1
    readers = list(zip(groups[copies:], of_summary.split(spec.head_dim), strict=False))
    from_summary = _fit_fc(draft, embedding, sample, name, value, sum(len(part) for _, part in readers))
    if copies:
        copier = _Group.of(draft.layers[0].self_attn, 0, spec.kv_heads)
        copier.keys[slow, of_name] += _SIGNAL
        copier.queries[:, slow] += name.T * _SIGNAL
        copier.read(of_value)
        raising = fit_logit_map(draft.head_weight(frozen), rows, embedding, draft.vocabulary) @ value
        copier.outputs[:, :, : len(of_value)] += raising[:, None] * _COPY_BOOST / len(of_value) / len(copier.queries)

    in_embeddings, in_states = _constants(embedding, sample, spec.mask_token_id)
    for (layer, group), part in readers:
        reader = _Group.of(draft.layers[layer].self_attn, group, spec.kv_heads)
        _look_back(draft, reader, constant, in_states if layer else in_embeddings)
        reader.read(part)
        reader.outputs[:, 0, : len(part)] += from_summary[:, part - of_summary[0]]
    if not spec.anchor_predicts:
        _cancel_mask(draft, embedding, sample)


def _cancel_mask(draft: BlockDraft, embedding: Tensor, sample: Transitions) -> None:
    """Spends the first attention's last value on a constant, with which it subtracts the mask's embedding.

    That embedding would otherwise reach the head, which reads it as a vote for every token as rare as the mask.
    """
    spec, attention = draft.spec, draft.get_submodule("layers.0.self_attn")
    context = draft.fuse(next(sample.chunks()).aux_hidden_states, TORCH)
    fit = LeastSquares(spec.hidden_size, 1, context.device)
    fit.add(context, torch.ones_like(context[:, :1]))
    attention.get_parameter("v_proj.weight")[-1] = fit.solve(ridge=0.1)[:, 0]
    outputs = attention.get_parameter("o_proj.weight").view(spec.hidden_size, spec.kv_heads, -1, spec.head_dim)
    outputs[:, -1, :, -1] = 0
    outputs[:, -1, -1, -1] = -embedding[spec.mask_token_id]  # The last head looks furthest back, past the block.


def _fit_fc(
    draft: BlockDraft, embedding: Tensor, sample: Transitions, name: Tensor, value: Tensor, summary: int
) -> Tensor:
    """Sets the context's coordinates. Returns [hidden, summary], which turns the summary back into a state."""
    weight, named = draft.fc.weight, 1 + name.shape[1] + value.shape[1]
    # No norm comes before fc, and the target's channels differ a hundredfold in size.
    # CUDA's `median` along a dimension has no deterministic kernel.
    medians = [
        part.aux_hidden_states.square().sort(0).values[len(part.aux_hidden_states) // 2].clone()
        for part in sample.chunks()
    ]
    squares = torch.stack(medians).mean(0)
    scales = (squares + 1e-3 * squares.median() + torch.finfo(squares.dtype).tiny).rsqrt()
    fit = LeastSquares(weight.shape[1], named + len(weight), weight.device)
    for part in sample.chunks():
        codes = embedded(embedding, part.tokens) @ name, embedded(embedding, part.after) @ value
        fit.add(
            unit(part.aux_hidden_states * scales),
            torch.cat([torch.ones_like(part.aux_hidden_states[:, :1]), *codes, unit(part.next_final)], 1),
        )

    prediction = fit.solve(ridge=0.1, outputs=slice(named, None))
    variances, directions = torch.linalg.eigh(prediction.T @ fit.gram() @ prediction / len(sample.tokens))
    sizes, directions = variances.flip(0)[:summary].clamp(min=1e-6).sqrt(), directions.flip(1)[:, :summary]
    fitted = torch.cat([fit.solve(ridge=0.01, outputs=slice(named)), prediction @ directions / sizes], 1)
    weight[: named + summary] = fitted.T * weight.square().sum(1).mean().sqrt()
    weight *= scales / scales.median()
    return directions * sizes


def _constants(embedding: Tensor, sample: Transitions, mask_token: int | None) -> tuple[Tensor, Tensor]:
    """Returns the directions along which any normed embedding, and any normed state, is about 1.

    They take the place of a bias, which the queries lack.
    """
    hidden = embedding.shape[1]
    in_embeddings, in_states = (LeastSquares(hidden, 1, embedding.device) for _ in range(2))
    for part in sample.chunks():
        tokens = part.tokens.clone()
        tokens[::5] = mask_token or 0
        in_embeddings.add(embedded(embedding, tokens), torch.ones_like(part.aux_hidden_states[:, :1]))
        in_states.add(unit(part.next_final), torch.ones_like(part.aux_hidden_states[:, :1]))
    return in_embeddings.solve(ridge=0.01)[:, 0], in_states.solve(ridge=0.01)[:, 0]


def _look_back(draft: BlockDraft, group: _Group, in_context: Tensor, in_slots: Tensor) -> None:
    """Makes head i attend to the context's last row from the slot that predicts draft token i."""
    frequencies = draft.rotary.frequencies.to(in_slots.device)
    half, fast = len(frequencies), max(3 * len(frequencies) // 8, 1)
    group.keys[:fast, in_context] += _SIGNAL
    for head, query in enumerate(group.queries):
        angles = (head + 2 - draft.spec.anchor_predicts) * frequencies[:fast, None]
        query[:fast] += angles.cos() * in_slots * _SIGNAL
        query[half : half + fast] -= angles.sin() * in_slots * _SIGNAL
