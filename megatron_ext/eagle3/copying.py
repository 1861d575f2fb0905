"""Starts a draft's attention able to copy from the context, which otherwise takes most of a short run to learn.

Slot s holds the feature of token s and the embedding of token s + 1. So a head whose query is the newest token, whose
key is the token that the feature came from, and whose value is the embedding, finds what followed this token earlier.
It matches on RoPE's slow dimensions, which barely turn. The other heads attend to their own slot, on the fast ones,
since attention is the embedding's only way into the layer. Only weights are set, so the export is an ordinary draft.
"""

from collections.abc import Iterable, Iterator, Sequence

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
_CHUNK_ROWS = 4096
"""The fits need only sums of products, so no more tokens than these are ever widened to fp32 at once."""


@torch.no_grad()
def start_copying(draft: Eagle3Draft, embedding: Tensor, sample: Iterable[tuple[Tensor, Tensor]]) -> None:
    """`sample` gives the tokens and taps of some conversations. The draft is new, and on the embedding's device."""
    spec, attention = draft.spec, draft.midlayer.self_attn
    conversations = [(tokens, taps.cpu()) for tokens, taps in sample]
    tokens = torch.cat([tokens for tokens, _ in conversations])
    rows = torch.arange(spec.vocab_size) if draft.loss_rows is None else draft.loss_rows
    rows = rows.to(embedding.device)
    codes = _Codes(embedding, torch.cat([tokens[::2], draft.vocabulary[rows]]))
    slow, fast = _split_dimensions(draft, len(tokens) / len(conversations))

    # The feature's first coordinates name its own token, and the next few the token before.
    name, before = codes.new(len(slow)), len(slow) // 3
    own_names = torch.cat([chunk @ name for chunk in _embedded(embedding, tokens)])
    names = torch.cat([own_names, own_names.roll(1, 0)[:, :before]], 1)
    feature_size = _fit_fc(draft, [chunk for _, taps in conversations for chunk in taps.split(_CHUNK_ROWS)], names)
    saying = _fit_head(draft, embedding, rows)

    # Each is [kv_heads, ..., head_dim, (embedding, feature), hidden].
    queries = attention.q_proj.weight.zero_().view(spec.kv_heads, -1, spec.head_dim, 2, spec.hidden_size)
    keys = attention.k_proj.weight.zero_().view(spec.kv_heads, spec.head_dim, 2, spec.hidden_size)
    values = attention.v_proj.weight.zero_().view_as(keys)
    outputs = attention.o_proj.weight.view(spec.hidden_size, spec.kv_heads, -1, spec.head_dim)
    coordinates = torch.arange(names.shape[1], device=names.device)
    gain = (_MATCH_SCORE * spec.head_dim**0.5 / len(slow)) ** 0.5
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
        raising = saying @ value
        outputs[:, group, 0] = raising * feature_size * _COPY_BOOST / (spec.kv_heads * spec.head_dim)


def _fit_fc(draft: Eagle3Draft, taps: Sequence[Tensor], names: Tensor) -> Tensor:
    """Makes the feature's first coordinates give `names`, [tokens, count]. Returns its typical size before that."""
    weight = draft.fc.weight
    fit, sizes = _LeastSquares(weight.shape[1], names.shape[1], weight.device), []
    for chunk, wanted in zip(taps, names.split([len(chunk) for chunk in taps]), strict=True):
        inputs = draft.fc_inputs(chunk.to(weight.device).float())
        sizes.append(draft.fc(inputs).square().mean(1).sqrt())
        fit.add(_unit(inputs), wanted)
    row_size = weight.square().sum(1).mean().sqrt()
    weight[: names.shape[1]] = fit.solve(ridge=0.01).T * row_size
    return torch.cat(sizes).median()


def _fit_head(draft: Eagle3Draft, embedding: Tensor, rows: Tensor) -> Tensor:
    """[hidden, hidden]: maps a direction to the state whose logits are the tokens' normed embeddings along it."""
    head, chunks = draft.lm_head.weight, rows.split(_CHUNK_ROWS)
    mean = sum(head[chunk].sum(0) for chunk in chunks) / len(rows)
    fit = _LeastSquares(head.shape[1], head.shape[1], head.device)
    for chunk, embedded in zip(chunks, _embedded(embedding, draft.vocabulary[rows]), strict=True):
        fit.add(head[chunk] - mean, embedded)
    return fit.solve(ridge=0.05)


class _LeastSquares:
    """Ridge regression, from rows that come a chunk at a time."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._gram = torch.zeros(inputs, inputs, device=device)
        self._cross = torch.zeros(inputs, outputs, device=device)

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        self._gram.addmm_(inputs.T, inputs)
        self._cross.addmm_(inputs.T, outputs)

    def solve(self, ridge: float) -> Tensor:
        """[inputs, outputs]. It can be called once."""
        return torch.linalg.solve(_add_ridge(self._gram, ridge), self._cross)


class _Codes:
    """Short random codes for tokens, which are as unlike each other as the width allows."""

    def __init__(self, embedding: Tensor, tokens: Tensor) -> None:
        self._moments = sum(chunk.T @ chunk for chunk in _embedded(embedding, tokens)) / torch.tensor(len(tokens))
        self._spread = torch.linalg.cholesky(_add_ridge(self._moments.clone(), ridge=0.05), upper=True)

    def new(self, width: int) -> Tensor:
        """[hidden, width]: maps a normed embedding to coordinates of about unit size."""
        directions = torch.randn(len(self._spread), width).to(self._spread.device)
        whitened = torch.linalg.solve_triangular(self._spread, directions, upper=True)
        return whitened / (whitened * (self._moments @ whitened)).sum(0).sqrt()


def _split_dimensions(draft: Eagle3Draft, typical_length: float) -> tuple[Tensor, Tensor]:
    """A head's slow and fast dimensions. RoPE pairs dimension i with i + head_dim / 2, fastest first."""
    half = draft.spec.head_dim // 2
    count = int((draft.rotary.frequencies * typical_length <= _MOST_TURN).sum())
    count = min(max(count, half // 4, 1), 3 * half // 4, draft.spec.hidden_size // 4)
    dimensions = torch.arange(2 * half, device=draft.vocabulary.device).view(2, half)
    return dimensions[:, -count:].flatten(), dimensions[:, :-count].flatten()


def _unit(rows: Tensor) -> Tensor:
    return F.rms_norm(rows, rows.shape[-1:])


def _embedded(embedding: Tensor, tokens: Tensor) -> Iterator[Tensor]:
    """The tokens' normed embeddings in fp32, a chunk at a time."""
    return (_unit(embedding[chunk].float()) for chunk in tokens.split(_CHUNK_ROWS))


def _add_ridge(gram: Tensor, ridge: float) -> Tensor:
    gram.diagonal().add_(ridge * gram.diagonal().mean())
    return gram
