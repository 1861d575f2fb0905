"""The head's losses on the torch path, each with its gradient, so that no logits are kept.

A loss takes fp32 logits and its labels, and may overwrite both. The labels are the target's probabilities, also
[rows, vocabulary], or each row's wanted token. It returns each row's loss, and that loss's gradient for the logits.
"""

from typing import Any

import torch
from torch import Tensor

LAMBDA_DECAY = 3.0
HARD_SHARE = 0.1
"""The share of hard cross entropy in DSpark's loss. The rest is the L1 distance."""
_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 25


def block_rows(vocab_size: int, device_type: str) -> int:
    """Returns how many rows to give a loss at once. It rereads them often, so on a CPU they should fit its cache."""
    return max((_CPU_BLOCK if device_type == "cpu" else _GPU_BLOCK) // vocab_size, 1)


def score(
    loss: str,
    logits: Tensor,
    teacher: Tensor | None,
    wanted: Tensor,
    places: Tensor,
    top_k: int,
    rates: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `Kernels.score`."""
    rows, parts = block_rows(logits.shape[1], logits.device.type), []
    for start in range(0, len(logits), rows):
        block, labels = logits[start : start + rows], places[start : start + rows]
        wide, tokens = block.float(), wanted[labels]
        p: Any = None if teacher is None else teacher.index_select(0, labels)
        placed = _placed(wide, tokens, top_k)
        if rates is not None:
            rates[start : start + rows] = torch.minimum(wide.softmax(-1), p).sum(-1)
        if loss == "hard_cross_entropy":
            losses, grad = hard_cross_entropy(wide, tokens)
        else:
            losses, grad = dspark(wide, p, tokens) if loss == "dspark" else SOFT_LOSSES[loss](wide, p)
        block.copy_(grad)
        parts.append((losses, *placed))
    losses, hit, near = map(torch.cat, zip(*parts, strict=True))
    return losses, hit, near


def cross_entropy(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    log_q = torch.log_softmax(logits, -1, out=logits)
    loss = -_row_dot(teacher, log_q)
    return loss, log_q.exp_().sub_(teacher)


def lk_alpha(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The LK-alpha loss: minus the log of the acceptance rate (arXiv 2602.23881)."""
    rate, rate_grad = _acceptance(logits.softmax(-1), teacher)
    rate = rate.clamp(min=1e-12)
    return -rate.log(), rate_grad.div_(-rate[:, None])


def lk_lambda(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The LK-lambda loss: cross entropy while a row is poor, shifting to the rejection rate as it improves.

    Each row has its own blend, where the paper takes one for a batch, so the gradient doesn't depend on the packing.
    """
    rate, rate_grad = _acceptance(logits.softmax(-1), teacher)
    entropy, entropy_grad = cross_entropy(logits, teacher)
    blend = torch.exp(-LAMBDA_DECAY * rate)
    return torch.lerp(1 - rate, entropy, blend), rate_grad.neg_().lerp_(entropy_grad, blend[:, None])


SOFT_LOSSES = {"cross_entropy": cross_entropy, "lk_alpha": lk_alpha, "lk_lambda": lk_lambda}


def hard_cross_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Cross entropy against one token. A token outside the vocabulary (-1) has no loss and no gradient."""
    log_q, known = torch.log_softmax(logits, -1, out=logits), (tokens >= 0).to(logits.dtype)[:, None]
    column = tokens.clamp(min=0)[:, None]
    loss = -known * log_q.gather(1, column)
    return loss[:, 0], log_q.exp_().mul_(known).scatter_add_(1, column, -known)


def dspark(logits: Tensor, teacher: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """DeepSpec's blend of hard cross entropy and L1 distance. The L1 distance is twice the rejection rate."""
    rate, rate_grad = _acceptance(logits.softmax(-1), teacher)
    hard, hard_grad = hard_cross_entropy(logits, tokens)
    return torch.lerp(2 * (1 - rate), hard, HARD_SHARE), rate_grad.mul_(-2).lerp_(hard_grad, HARD_SHARE)


def _acceptance(q: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the acceptance rate, which is the sum of min(p, q), and its gradient for q's logits."""
    below = q * (q < p)
    return torch.minimum(p, q).sum(-1), below.addcmul_(q, below.sum(-1, keepdim=True), value=-1)


def _row_dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1)


def _placed(logits: Tensor, wanted: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Returns whether the wanted token is the argmax, and whether it is in the top k. A token of -1 is neither."""
    own, known = logits.gather(1, wanted.clamp(min=0)[:, None]), wanted >= 0
    top, argmax = logits.max(1)
    is_top = known & (own[:, 0] >= top)
    near = is_top if top_k == 1 else known & ((logits > own).sum(1, dtype=torch.int32) < top_k)
    return is_top & (argmax == wanted), near
