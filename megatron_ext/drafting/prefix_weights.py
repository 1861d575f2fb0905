"""The weights of D-PACE and D-PAL (arXiv 2610.28355): a draft token counts for what it adds to the acceptance length.

A draft token is accepted only if all those before it are. So its weight is the sum, over the prefixes that include it,
of the chance that the whole prefix is accepted. The weights are constants to the gradient.
"""

import torch
from torch import Tensor

_LEAST_CHANCE = {"dpace": 0.5, "dpal": 0.3}
"""Each token's chance is smoothed to at least this, so that a poor draft still trains its later tokens."""


def smoothed_chances(loss: str, losses: Tensor, rates: Tensor | None, is_known: Tensor) -> Tensor:
    """Returns each draft token's chance of being accepted.

    D-PACE takes the draft's probability of the right token, which is 0 unless that token `is_known` to the head.
    D-PAL takes the acceptance rate under sampling.
    """
    chances = rates if loss == "dpal" else torch.exp(-losses) * is_known
    assert chances is not None
    return _LEAST_CHANCE[loss] + (1 - _LEAST_CHANCE[loss]) * chances


def prefix_weights(chances: Tensor, counted: Tensor) -> Tensor:
    """Returns the weights. All three are [chains, depth], and a token that isn't `counted` is passed over."""
    prefixes = torch.where(counted, chances, 1).cumprod(1) * counted
    # With `train.deterministic`, torch refuses `cumsum` on CUDA.
    return prefixes[:, :, None].expand(-1, -1, chances.shape[1]).tril().sum(1) * counted
