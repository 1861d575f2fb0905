"""Estimates the FLOPs and the memory of the draft's forward and backward pass."""

from dataclasses import dataclass

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.kernels.torch_losses import block_rows


@dataclass(frozen=True)
class Flops:
    """The FLOPs of the matrix products, grouped by the quantity that they grow with."""

    per_token: float
    """The cost of `fc`, of the depth-0 key and value, and of every layer but the last."""
    per_label: float
    """The cost of the target's distribution, and of the embedding's half of Q, K and V."""
    per_row: float
    """The cost of one chain in the last layer and the head, without its own key and value."""
    per_layer: float
    """The cost of one chain in any other layer."""
    per_own_key: float
    per_score: float
    """The cost of one query against one key."""
    spec: Eagle3Spec

    @classmethod
    def of(cls, spec: Eagle3Spec, frozen_head: bool, soft_labels: bool = True) -> "Flops":
        """Counts 2 FLOPs a weight for each product, and one more product for each gradient that is needed."""
        hidden, head = spec.hidden_size, spec.hidden_size * spec.vocab_size
        query, key_value = (hidden * heads * spec.head_dim for heads in (spec.heads, 2 * spec.kv_heads))
        layer, lower = 6 * (2 * query + 3 * hidden * spec.intermediate_size), spec.layers - 1
        fc = (6 if spec.fc_norm or spec.norm_before_fc else 4) * len(spec.taps) * hidden**2
        return cls(
            per_token=fc + 6 * 2 * key_value + lower * (layer + 6 * key_value) + (6 * query if lower else 0),
            per_label=2 * head * soft_labels + 6 * (query + key_value),
            per_row=layer + (4 if frozen_head else 6) * head,
            per_layer=layer,
            per_own_key=6 * key_value,
            per_score=12 * spec.heads * spec.head_dim,
            spec=spec,
        )

    def context(self, length: int) -> float:
        """Returns the FLOPs of the work that all the chains of one conversation share."""
        seen = min(length / 2, self.spec.window or length)
        return length * (self.per_token + (self.spec.layers - 1) * seen * self.per_score)

    def depth(self, depth: int, rows: float, scores: float) -> float:
        layers, scores = self.spec.layers if depth else 1, min(scores, rows * (self.spec.window or scores))
        products = self.per_row + (layers - 1) * self.per_layer + (layers * self.per_own_key if depth else 0)
        return rows * products + layers * (scores + rows * depth) * self.per_score


def activation_bytes(spec: Eagle3Spec, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
    """Estimates one micro-batch's peak memory in the worst case: every token is supervised and no chain ends early.

    `draft.kernels=auto` counts as the torch path, which needs more.
    """
    fused, depth = config.kernels == "triton", config.guesses
    hidden, query, key = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    chains = min(max(config.chunk_rows // depth, 1), round(tokens * config.anchor_fraction))
    # A norm stores its input and its output. On a CPU, torch's norm is several operations and stores more.
    norm = hidden * (2 * itemsize + (0 if fused or device_type != "cpu" else 4 if itemsize == 4 else 8 - itemsize))
    per_tap = (spec.fc_norm + spec.norm_before_fc) * (norm if fused else norm - hidden * itemsize)
    per_token = len(spec.taps) * per_tap + 2 * norm + (hidden + 4 * spec.head_dim) * itemsize + 2 * key * (itemsize + 4)
    per_row = 3 * norm + (2 * query + (depth - 1) * key + (3 if fused else 4) * spec.intermediate_size) * itemsize
    lower = spec.layers - 1
    per_token += lower * (per_row - norm + (2 - depth) * key * itemsize + 2 * key * (itemsize + 4) + hidden * itemsize)
    per_token += 0 if fused or not lower else min(tokens // 2, spec.window or tokens) * itemsize  # The causal mask.
    per_chain = depth * per_row + (depth - 1) * lower * (per_row - norm) + norm
    per_chain += (3 * hidden + 2 * query + 4 * key) * itemsize + 4 * spec.vocab_size
    per_chain += config.weighs_prefixes * (depth - 1) * spec.vocab_size * itemsize  # Every depth's logits are kept.
    # These tensors are temporary: the target's logits, one depth's logits, or the gradients in its MLP or attention.
    brief = [chains * spec.vocab_size * itemsize, chains * (3 * spec.intermediate_size + hidden) * itemsize]
    if not fused:
        # This sizes the mask as if all tokens were one conversation. With a window, each depth has its own mask.
        seen = tokens - chains // 2
        per_chain += (depth * min(seen, spec.window + 256) if spec.window else seen) * itemsize
        copies = 3 if config.token_loss == "cross_entropy" else 6
        brief[0] += copies * 4 * spec.vocab_size * min(chains, block_rows(spec.vocab_size, device_type))
        brief.append(tokens * (4 * query * itemsize + 4 * key))
    in_chunk = max(chains * per_chain + max(brief), chains * 8 * spec.vocab_size)
    after_chunks = tokens * 2 * hidden * itemsize
    stacked_qkv = (2 + lower) * hidden * (query + 2 * key) * itemsize
    return stacked_qkv + tokens * per_token + max(in_chunk, after_chunks)
