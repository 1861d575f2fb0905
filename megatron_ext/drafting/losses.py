"""Losses between the draft's and the target's distributions, each with its gradient, so that no logits are kept.

Each takes fp32 logits and the target's probabilities, both [rows, vocabulary], and may overwrite both. It returns the
loss of each row, and that loss's gradient for the logits.
"""

import torch
from torch import Tensor

_LAMBDA_DECAY = 3.0
_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 25


def block_rows(vocab_size: int, device_type: str) -> int:
    """How many rows to give a loss at once. It reads them many times, so on a CPU they should stay in its cache."""
    return max((_CPU_BLOCK if device_type == "cpu" else _GPU_BLOCK) // vocab_size, 1)


def cross_entropy(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    log_q = torch.log_softmax(logits, -1, out=logits)
    loss = -_row_dot(teacher, log_q)
    return loss, log_q.exp_().sub_(teacher)


def lk_alpha(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Minus the log of the acceptance rate (arXiv 2602.23881)."""
    rate, rate_grad = _acceptance(logits.softmax(-1), teacher)
    rate = rate.clamp(min=1e-12)
    return -rate.log(), rate_grad.div_(-rate[:, None])


def lk_lambda(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Cross entropy while a row is poor, and more and more the rejection rate as it improves.

    Each row has its own blend, where the paper takes one for a batch, so the gradient doesn't depend on the packing.
    """
    rate, rate_grad = _acceptance(logits.softmax(-1), teacher)
    entropy, entropy_grad = cross_entropy(logits, teacher)
    blend = torch.exp(-_LAMBDA_DECAY * rate)
    return torch.lerp(1 - rate, entropy, blend), rate_grad.neg_().lerp_(entropy_grad, blend[:, None])


LOSSES = {"cross_entropy": cross_entropy, "lk_alpha": lk_alpha, "lk_lambda": lk_lambda}


def _acceptance(q: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of min(p, q), and its gradient for q's logits."""
    below = q * (q < p)
    return torch.minimum(p, q).sum(-1), below.addcmul_(q, below.sum(-1, keepdim=True), value=-1)


def _row_dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1)
