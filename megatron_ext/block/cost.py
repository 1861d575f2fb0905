"""Estimates the FLOPs and the memory of the draft's forward and backward pass."""

from dataclasses import dataclass

from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.kernels.torch_losses import block_rows
from megatron_ext.target.embedding_and_head import logits_per_chunk


def head_rows(spec: BlockSpec, config: DraftConfig, device_type: str) -> int:
    """Returns how many predictions have their logits in memory at once."""
    return max(min(config.chunk_rows, logits_per_chunk(device_type) // spec.vocab_size), 1)


def recomputed_layers(spec: BlockSpec, config: DraftConfig, blocks: int) -> int:
    """Returns how many layers are recomputed. The others store as much as `draft.chunk_rows` slots would."""
    kept = spec.layers * config.chunk_rows // max(blocks * spec.slots_for(config.guesses), 1)
    return max(spec.layers - kept, 0)


def _conv_deltas(spec: BlockSpec) -> int:
    """Returns how many kernel weights one layer's four convolutions project from a slot."""
    return spec.conv_kernel_size and 4 * spec.conv_kernel_size * spec.hidden_size // spec.conv_group_size


@dataclass(frozen=True)
class Flops:
    """The FLOPs of the matrix products, grouped by the quantity that they grow with. Recomputation isn't counted."""

    per_token: float
    """The cost of `fc`, and of every layer's key and value."""
    per_block: float
    """The cost of one block's slots in all the layers."""
    per_prediction: float
    """The cost of one slot in the head."""
    per_label: float
    """The cost of the target's distribution, and of the Markov bias."""
    per_score: float
    """The cost of one block against one key, in all layers."""
    slots: int

    @classmethod
    def of(cls, spec: BlockSpec, config: DraftConfig) -> "Flops":
        """Counts 2 FLOPs a weight for each product, and one more product for each gradient that is needed."""
        hidden, head, slots = spec.hidden_size, spec.hidden_size * spec.vocab_size, spec.slots_for(config.guesses)
        query, key_value = (hidden * heads * spec.head_dim for heads in (spec.heads, 2 * spec.kv_heads))
        layer = 6 * (2 * query + key_value + 3 * hidden * spec.intermediate_size + hidden * _conv_deltas(spec))
        soft = bool(spec.confidence_inputs) or config.token_loss != "hard_cross_entropy"
        return cls(
            per_token=4 * len(spec.taps) * hidden**2 + 6 * spec.layers * key_value,
            per_block=slots * spec.layers * layer + 6 * config.guesses * hidden * spec.selector_rank,
            per_prediction=(6 if spec.own_head and not config.freeze_head else 4) * head,
            per_label=2 * head * soft + 6 * spec.markov_rank * spec.vocab_size,
            per_score=12 * slots * spec.layers * spec.heads * spec.head_dim,
            slots=slots,
        )

    def total(self, tokens: int, blocks: int, predictions: int, labels: int, seen: float) -> float:
        """Returns a batch's FLOPs. `seen` is the number of context keys that a block sees, summed over the blocks."""
        scores = (seen + blocks * self.slots) * self.per_score
        in_head = predictions * self.per_prediction + labels * self.per_label
        return tokens * self.per_token + blocks * self.per_block + in_head + scores


def activation_bytes(spec: BlockSpec, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
    """Estimates the peak memory of any micro-batch of that many tokens.

    `draft.kernels=auto` counts as the torch path, which needs more. Short conversations have the most blocks, but fewer
    blocks can need more memory, as fewer layers are recomputed.
    """
    most, budget = round(tokens * config.anchor_fraction), spec.layers * config.chunk_rows
    fullest = [budget // (kept * spec.slots_for(config.guesses)) for kept in range(1, spec.layers + 1)]
    counts = {min(blocks, most) for blocks in (most, *fullest)}
    return max(_peak_bytes(spec, config, tokens, blocks, itemsize, device_type) for blocks in counts)


def _peak_bytes(spec: BlockSpec, config: DraftConfig, tokens: int, blocks: int, itemsize: int, device_type: str) -> int:
    fused = config.kernels == "triton"
    hidden, query, key = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    rows, predictions = blocks * spec.slots_for(config.guesses), blocks * config.guesses
    # A norm stores its input and its output. On a CPU, torch's norm is several operations and stores more.
    more = 0 if fused or device_type != "cpu" else 4 if itemsize == 4 else 8 - itemsize
    per_row = (4 * hidden + 3 * query + 3 * key + (3 if fused else 4) * spec.intermediate_size) * itemsize
    if spec.conv_kernel_size:  # Each of the four convolutions stores one more state.
        per_row += (4 * hidden + _conv_deltas(spec)) * itemsize
    layer = rows * (per_row + (2 * hidden + query + key) * more) + tokens * key * (3 * itemsize + more)
    in_backward = rows * (2 * spec.intermediate_size + 2 * hidden) * itemsize
    recomputed = recomputed_layers(spec, config, blocks)
    kept_inputs, kept_layers = recomputed * rows * hidden * itemsize, (spec.layers - recomputed) * layer
    shared = tokens * hidden * (2 * itemsize + more) + (rows + tokens) * 2 * spec.head_dim * itemsize
    if not fused:  # The masks.
        shared += rows * min(tokens, config.block.anchors) // 2 * itemsize

    chunk = min(head_rows(spec, config, device_type), blocks if config.chain_top_k else predictions)
    shares_labels = config.anchor_fraction == 1 and not config.chain_top_k
    labels = chunk // config.guesses + config.guesses if shares_labels else chunk
    # The target's logits and probabilities are both in fp32. Only the probabilities are kept beside the draft's logits.
    logits = spec.vocab_size * max(8 * labels, labels * (4 + shares_labels * itemsize) + chunk * itemsize)
    logits += 0 if fused else 5 * 4 * spec.vocab_size * min(chunk, block_rows(spec.vocab_size, device_type))
    # The selector has each query with its two factors and its gradient, and each candidate's code with its gradient.
    selector = spec.selector_rank * (predictions * (3 * itemsize + 4) + chunk * spec.selector_top_k * (itemsize + 4))
    in_head = predictions * hidden * (2 * itemsize + more + 4) + logits + selector
    return shared + kept_inputs + max(kept_layers + in_head, max(kept_layers, layer) + in_backward)
