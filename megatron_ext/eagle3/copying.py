"""Starts a draft's attention able to copy from the context, which otherwise takes most of a short run to learn.

Slot s holds the feature of token s and the embedding of token s + 1. So a head whose query is the newest token, whose
key is the token that the feature came from, and whose value is the embedding, finds what followed this token earlier.
It matches on RoPE's slow dimensions, which barely turn. The other heads attend to their own slot, on the fast ones,
since attention is the embedding's only way into the layer. Only weights are set, so the export is an ordinary draft.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.eagle3.model import Eagle3Draft

SAMPLE_TOKENS_PER_WIDTH = 14
"""The fit has a width of inputs for each tap, and wants several tokens for each input."""
_MATCH_SCORE, _OWN_SCORE = 10.0, 12.0
_COPY_BOOST = 19.0
"""To a copied token's logit, before the rest of the layer has its say."""
_MOST_TURN = 3.5
"""In radians, over a typical conversation."""


@torch.no_grad()
def start_copying(draft: Eagle3Draft, embedding: Tensor, sample: Iterable[tuple[Tensor, Tensor]]) -> None:
    """`sample` gives the tokens and taps of some conversations. The draft is new, and on the embedding's device."""
    spec, attention = draft.spec, draft.midlayer.self_attn
    conversations = list(sample)
    tokens = torch.cat([tokens for tokens, _ in conversations])
    inputs = torch.cat([draft.fc_inputs(taps.float()) for _, taps in conversations])
    rows = slice(None) if draft.loss_rows is None else draft.loss_rows
    seen, sayable = (_unit(embedding[ids].float()) for ids in (tokens, draft.vocabulary[rows]))
    codes = _Codes(torch.cat([seen[::2], sayable]))
    slow, fast = _split_dimensions(draft, len(tokens) / len(conversations))

    # The feature's first coordinates name its own token, and the next few the token before.
    name, before = codes.new(len(slow)), len(slow) // 3
    names = torch.cat([seen @ name, seen.roll(1, 0) @ name[:, :before]], 1)
    feature_size = draft.fc(inputs).square().mean(1).sqrt().median()
    row_size = draft.fc.weight.square().sum(1).mean().sqrt()
    draft.fc.weight[: names.shape[1]] = _fit(_unit(inputs), names, ridge=0.01).T * row_size

    # Each is [kv_heads, ..., head_dim, (embedding, feature), hidden].
    queries = attention.q_proj.weight.zero_().view(spec.kv_heads, -1, spec.head_dim, 2, spec.hidden_size)
    keys = attention.k_proj.weight.zero_().view(spec.kv_heads, spec.head_dim, 2, spec.hidden_size)
    values = attention.v_proj.weight.zero_().view_as(keys)
    outputs = attention.o_proj.weight.view(spec.hidden_size, spec.kv_heads, -1, spec.head_dim)
    coordinates = torch.arange(names.shape[1], device=names.device)
    gain, head = (_MATCH_SCORE * spec.head_dim**0.5 / len(slow)) ** 0.5, draft.lm_head.weight[rows]
    for group in range(spec.kv_heads):
        own = torch.randn(len(fast), 2, spec.hidden_size).to(names.device)
        own *= (_OWN_SCORE * spec.head_dim**0.5 / own.numel()) ** 0.5
        keys[group, fast], queries[group, 1:, fast] = own, own
        values[group, :, 0] = (value := codes.new(spec.head_dim)).T
        keys[group, slow, 1, coordinates[: len(slow)]] = gain
        queries[group, 0, slow, 0] = name.T * gain
        if group:  # These match on the last two tokens.
            second = slow[torch.randperm(len(slow))[:before]]
            keys[group, second], queries[group, 0, second] = 0, 0
            keys[group, second, 1, coordinates[len(slow) :]] = 1.3 * gain
            queries[group, 0, second, 1, coordinates[:before]] = 1.3 * gain
        # What raises a token's logit by how much its code is like the value that was read.
        raising = _fit(head - head.mean(0), sayable @ value, ridge=0.05)
        outputs[:, group, 0] = raising * feature_size * _COPY_BOOST / (spec.kv_heads * spec.head_dim)


class _Codes:
    """Short random codes for tokens, which are as unlike each other as the width allows."""

    def __init__(self, embeddings: Tensor) -> None:
        self._embeddings = embeddings
        self._spread = torch.linalg.cholesky(_gram(embeddings, ridge=0.05), upper=True)

    def new(self, width: int) -> Tensor:
        """[hidden, width]: maps a normed embedding to coordinates of about unit size."""
        directions = torch.randn(len(self._spread), width).to(self._spread.device)
        whitened = torch.linalg.solve_triangular(self._spread, directions, upper=True)
        return whitened / (self._embeddings @ whitened).square().mean(0).sqrt()


def _split_dimensions(draft: Eagle3Draft, typical_length: float) -> tuple[Tensor, Tensor]:
    """A head's slow and fast dimensions. RoPE pairs dimension i with i + head_dim / 2, fastest first."""
    half = draft.spec.head_dim // 2
    count = int((draft.rotary.frequencies * typical_length <= _MOST_TURN).sum())
    count = min(max(count, half // 4, 1), 3 * half // 4, draft.spec.hidden_size // 4)
    dimensions = torch.arange(2 * half, device=draft.vocabulary.device).view(2, half)
    return dimensions[:, -count:].flatten(), dimensions[:, :-count].flatten()


def _unit(rows: Tensor) -> Tensor:
    return F.rms_norm(rows, rows.shape[-1:])


def _gram(rows: Tensor, ridge: float) -> Tensor:
    gram = rows.T @ rows
    gram.diagonal().add_(ridge * gram.diagonal().mean())
    return gram


def _fit(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    return torch.linalg.solve(_gram(inputs, ridge), inputs.T @ outputs)
