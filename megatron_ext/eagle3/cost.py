"""What the draft's forward and backward pass costs, in FLOPs and in memory."""

from dataclasses import dataclass

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.kernels.torch_losses import block_rows


@dataclass(frozen=True)
class Flops:
    """The FLOPs of the matrix products, by what they grow with."""

    per_token: float
    """`fc`, and the depth-0 key and value."""
    per_label: float
    """The target's distribution, and the embedding's half of Q, K and V."""
    per_row: float
    """One chain at one depth, without its own key and value."""
    per_own_key: float
    per_score: float
    """One query against one key."""

    @classmethod
    def of(cls, spec: Eagle3Spec, frozen_head: bool) -> "Flops":
        """A product is 2 FLOPs a weight, and its backward pass one more product for each gradient that is needed."""
        hidden, head = spec.hidden_size, spec.hidden_size * spec.vocab_size
        query, key_value = (hidden * heads * spec.head_dim for heads in (spec.heads, 2 * spec.kv_heads))
        return cls(
            per_token=(6 if spec.fc_norm or spec.norm_before_fc else 4) * len(spec.taps) * hidden**2
            + 6 * 2 * key_value,
            per_label=2 * head + 6 * (query + key_value),
            per_row=6 * (2 * query + 3 * hidden * spec.intermediate_size) + (4 if frozen_head else 6) * head,
            per_own_key=6 * key_value,
            per_score=12 * spec.heads * spec.head_dim,
        )

    def depth(self, depth: int, rows: float, scores: float) -> float:
        return rows * (self.per_row + (self.per_own_key if depth else 0)) + (scores + rows * depth) * self.per_score


def activation_bytes(spec: Eagle3Spec, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
    """The peak of one micro-batch, with every token supervised and no chain ended early, which is the most."""
    hidden, query, key = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    per_token = (3 + len(spec.taps) * (3 if spec.fc_norm else 1)) * hidden * itemsize + 2 * key * (itemsize + 4)
    per_row = (10 * hidden + 2 * query + 2 * key + 4 * spec.intermediate_size) * itemsize
    per_chain = (4 + itemsize) * spec.vocab_size  # The target's distribution, and one depth's logits.
    chains = min(max(config.chunk_rows // config.depth, 1), round(tokens * config.anchor_fraction))
    copies = 3 if config.loss == "cross_entropy" else 6
    in_loss = copies * 4 * spec.vocab_size * min(chains, block_rows(spec.vocab_size, device_type))
    return in_loss + tokens * per_token + chains * (config.depth * per_row + per_chain + tokens * itemsize // 2)
