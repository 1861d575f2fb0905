"""The matrix-product FLOPs of the draft's forward and backward pass."""

from dataclasses import dataclass

from megatron_ext.eagle3.spec import DraftSpec


@dataclass(frozen=True)
class Flops:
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
    def of(cls, spec: DraftSpec, frozen_head: bool) -> "Flops":
        """A product is 2 FLOPs a weight, and its backward pass one more product for each gradient that is needed."""
        hidden, head = spec.hidden_size, spec.hidden_size * spec.vocab_size
        query, key_value = (hidden * heads * spec.head_dim for heads in (spec.heads, 2 * spec.kv_heads))
        return cls(
            per_token=(6 if spec.fc_norm or spec.norm_before_fc else 4) * 3 * hidden**2 + 6 * 2 * key_value,
            per_label=2 * head + 6 * (query + key_value),
            per_row=6 * (2 * query + 3 * hidden * spec.intermediate_size) + (4 if frozen_head else 6) * head,
            per_own_key=6 * key_value,
            per_score=12 * spec.heads * spec.head_dim,
        )

    def depth(self, depth: int, rows: float, scores: float) -> float:
        return rows * (self.per_row + (self.per_own_key if depth else 0)) + (scores + rows * depth) * self.per_score
