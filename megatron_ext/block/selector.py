"""DFlash 2's selector, which chooses among a slot's top candidates by the token before them, and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.wgrad import Matrix


class CandidateSelector(nn.Module):
    """A low-rank bias for each pair of tokens, in which the slot's state scales each of the rank's coordinates."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.top_k = spec.selector_top_k
        self.predecessor_codebook = nn.Parameter(torch.empty(spec.vocab_size, spec.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(spec.vocab_size, spec.selector_rank))
        self.hidden_projection = nn.Linear(spec.hidden_size, spec.selector_rank, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, states: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each slot's query, [slots, rank], and the successors' codes. Their products are the biases."""
        queries = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(states)
        return queries, self.successor_codebook

    def choose(self, logits: Tensor, states: Tensor, previous: Tensor) -> Tensor:
        """Returns the token that an engine drafts for each slot."""
        (queries, successors), (unary, tokens) = self(states, previous), logits.topk(self.top_k)
        best = _scores(unary, queries, successors[tokens]).argmax(1, keepdim=True)
        return tokens.gather(1, best)[:, 0]

    def codebooks(self) -> nn.Module:
        return nn.ParameterList([self.predecessor_codebook, self.successor_codebook])


class Candidates:
    """Some predictions' top k tokens and then their label, each with its score, as [predictions, k + 1].

    The selector's loss is the cross entropy over the top k. A label that isn't among them takes the place of the last.
    A label of -1 is outside the vocabulary, and has no loss.
    """

    def __init__(self, logits: Tensor, labels: Tensor, queries: Tensor, successors: Matrix, top_k: int) -> None:
        """Reads the logits, which the head's own loss may then overwrite."""
        top = logits.topk(min(top_k, logits.shape[1])).indices
        self._tokens = torch.cat([top, labels.clamp(min=0)[:, None]], 1)
        self._labels, self._queries, self._successors = labels[:, None], queries, successors
        self._codes = successors.value[self._tokens]
        self._scores = _scores(logits.gather(1, self._tokens), queries, self._codes)

    def placed(self, wanted: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """Returns whether the selector chooses the wanted token, and whether that is among its first `top_k`."""
        scores = self._scores[:, :-1]
        is_wanted = self._tokens.gather(1, scores.topk(min(top_k, scores.shape[1])).indices) == wanted[:, None]
        return is_wanted[:, 0], is_wanted.any(1)

    def backward(self, logit_grad: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each prediction's loss and its query's gradient, and adds to the logits' and successors' gradients.

        `logit_grad` is before the `weights`, as `Kernels.score` leaves it.
        """
        is_label = self._tokens == self._labels
        is_in_top = is_label[:, :-1].any(1)
        left_out = torch.zeros_like(is_label)
        left_out[:, -2], left_out[:, -1] = ~is_in_top, is_in_top
        is_label &= ~left_out
        log_q = self._scores.masked_fill(left_out, -torch.inf).log_softmax(1)
        grad = log_q.exp() * (self._labels >= 0) - is_label.to(log_q.dtype)

        logit_grad.scatter_add_(1, self._tokens, grad.to(logit_grad.dtype))
        grad = (grad * weights[:, None])[:, :, None]
        assert self._successors.grad is not None
        self._successors.grad.index_add_(0, self._tokens.flatten(), (grad * self._queries[:, None]).flatten(0, 1))
        return -log_q.masked_fill(~is_label, 0).sum(1), (grad * self._codes).sum(1)


def _scores(unary: Tensor, queries: Tensor, successors: Tensor) -> Tensor:
    """Adds the biases to the candidates' own logits, in at least fp32. `successors` is [slots, candidates, rank]."""
    return unary.to(torch.promote_types(unary.dtype, torch.float32)) + (successors @ queries[:, :, None])[:, :, 0]
