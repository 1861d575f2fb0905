"""The bytes that one micro-batch of the draft holds at its peak, besides the weights and their gradients."""

from megatron_ext.eagle3.config import DraftConfig
from megatron_ext.eagle3.losses import block_rows
from megatron_ext.eagle3.spec import DraftSpec


def activation_bytes(spec: DraftSpec, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
    """With every token supervised and no chain ended early, which is the most."""
    hidden, query, key = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    per_token = (12 if spec.fc_norm else 6) * hidden * itemsize + 2 * key * (itemsize + 4)
    per_row = (10 * hidden + 2 * query + 2 * key + 4 * spec.intermediate_size) * itemsize
    per_chain = (4 + itemsize) * spec.vocab_size  # The target's distribution, and one depth's logits.
    chains = min(max(config.chunk_rows // config.depth, 1), round(tokens * config.anchor_fraction))
    copies = 3 if config.loss == "cross_entropy" else 6
    in_loss = copies * 4 * spec.vocab_size * min(chains, block_rows(spec.vocab_size, device_type))
    return in_loss + tokens * per_token + chains * (config.depth * per_row + per_chain + tokens * itemsize // 2)
