"""Initialises a draft so that it can already copy from its context and predict the next state linearly.

From random weights, a draft spends most of a short run learning those two things.

Slot s holds the feature of token s and the embedding of token s + 1. So a head whose query is the newest token, whose
key is the token that the feature came from, and whose value is the embedding, finds what followed this token earlier.
It matches on RoPE's slow dimensions, which barely turn. The other heads attend to their own slot, on the fast ones,
since attention is the embedding's only way into the layer. What they read, and the rest of the feature, then add up to
a regression of the target's next state. Only weights are set, so the export is an ordinary draft.
"""

import torch
from torch import Tensor

from megatron_ext.drafting.fitting import Codes, LeastSquares, Transitions, embedded, fit_logit_map, slow_and_fast, unit
from megatron_ext.eagle3.model import Eagle3Draft

_MATCH_SCORE, _OWN_SCORE = 10.0, 12.0
_COPY_BOOST = 19.0
"""The amount added to a copied token's logit, before the rest of the layer changes it."""
_LEFT_RANDOM = 0.5
"""The fraction of a random weight that is kept when a fitted weight is added to it."""


@torch.no_grad()
def fit_start(draft: Eagle3Draft, embedding: Tensor, sample: Transitions) -> None:
    """Sets the weights of a new draft, which must be on the embedding's device."""
    spec, attention = draft.spec, draft.midlayer.self_attn
    rows = (torch.arange(spec.vocab_size) if draft.loss_rows is None else draft.loss_rows).to(embedding.device)
    codes = Codes(embedding, torch.cat([sample.tokens[::2], draft.vocabulary[rows]]))
    slow, fast = slow_and_fast(draft.rotary.frequencies, sample.typical_length, spec.hidden_size // 2)
    name, value = codes.new(len(slow)), codes.new(spec.kv_heads * spec.head_dim)

    feature_size, from_values = _fit_fc(draft, embedding, sample, name, value)
    _match_codes(draft, name, slow, fast)
    attention.v_proj.weight.zero_()[:, : spec.hidden_size] = value.T

    # In each group, the first head copies. It raises a token's logit by how much its code is like the value.
    outputs = attention.o_proj.weight.view(spec.hidden_size, spec.kv_heads, -1, spec.head_dim)
    raising = fit_logit_map(draft.lm_head.weight, rows, embedding, draft.vocabulary) @ value
    outputs[:, :, 0] = raising.view_as(outputs[:, :, 0]) * feature_size * _COPY_BOOST / value.shape[1]
    own = outputs[:, :, 1:]
    own.mul_(_LEFT_RANDOM).add_(from_values.reshape(*own.shape[:2], 1, -1) / max(own.shape[2], 1))
    if spec.fc_norm and spec.norm_output:  # A chain's later features are then about as large as its first.
        draft.norm.weight.fill_(0.5)


def _fit_fc(
    draft: Eagle3Draft, embedding: Tensor, sample: Transitions, name: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """Fits `fc`, so that a feature's first coordinates encode its token and the one before.

    The other coordinates predict the target's next state. Returns the size of a typical feature, and a [hidden, values]
    matrix that gives what the newest token's value adds to that prediction.
    """
    weight, before = draft.fc.weight, name[:, : name.shape[1] // 3]
    (hidden, aux_width), names = weight.shape, name.shape[1] + before.shape[1]
    fit, sizes = LeastSquares(aux_width + value.shape[1], names + hidden, weight.device), []
    for part in sample.chunks():
        inputs = draft.fc_inputs(part.aux_hidden_states)
        sizes.append(draft.fc(inputs[::16]).square().mean(1).sqrt())
        wanted = embedded(embedding, part.tokens) @ name, embedded(embedding, part.before) @ before
        newest = embedded(embedding, part.after) @ value
        fit.add(torch.cat([unit(inputs), newest], 1), torch.cat([*wanted, unit(part.next_final)], 1))
    row_size, feature_size = weight.square().sum(1).mean().sqrt(), torch.cat(sizes).median()
    prediction = fit.solve(ridge=0.1, outputs=slice(names, None)).T
    weight.mul_(_LEFT_RANDOM).add_(prediction[:, :aux_width] * row_size)
    weight[:names] = fit.solve(ridge=0.01, inputs=slice(aux_width), outputs=slice(names)).T * row_size
    return feature_size, prediction[:, aux_width:] * feature_size


def _match_codes(draft: Eagle3Draft, name: Tensor, slow: Tensor, fast: Tensor) -> None:
    """Sets the query and key weights. Every group but the first matches on the last two tokens."""
    spec, attention = draft.spec, draft.midlayer.self_attn
    # Each is [kv_heads, ..., head_dim, (embedding, feature), hidden].
    queries = attention.q_proj.weight.zero_().view(spec.kv_heads, -1, spec.head_dim, 2, spec.hidden_size)
    keys = attention.k_proj.weight.zero_().view(spec.kv_heads, spec.head_dim, 2, spec.hidden_size)
    own_name, name_before = torch.arange(len(slow) + len(slow) // 3).split([len(slow), len(slow) // 3])
    gain = (_MATCH_SCORE * spec.head_dim**0.5 / max(len(slow), 1)) ** 0.5
    for group in range(spec.kv_heads):
        own = torch.randn(len(fast), 2, spec.hidden_size).to(name.device)
        own *= (_OWN_SCORE * spec.head_dim**0.5 / own.numel()) ** 0.5
        keys[group, fast], queries[group, 1:, fast] = own, own
        keys[group, slow, 1, own_name] = gain
        queries[group, 0, slow, 0] = name.T * gain
        if group:
            second = slow[torch.randperm(len(slow))[: len(name_before)]]
            keys[group, second], queries[group, 0, second] = 0, 0
            keys[group, second, 1, name_before] = 1.3 * gain
            queries[group, 0, second, 1, own_name[: len(name_before)]] = 1.3 * gain
