"""Estimates the FLOPs and the memory of a head's forward and backward pass."""

from dataclasses import dataclass

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.spec import as_in_loss
from megatron_ext.kernels.torch_losses import block_rows
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.spec import MtpSpec
from megatron_ext.mtp.tensors import skeleton


@dataclass(frozen=True)
class Flops:
    """The FLOPs of the matrix products, grouped by the quantity that they grow with.

    A trained weight costs 6 FLOPs, and a weight of the frozen head costs 4.
    """

    per_token: float
    """The cost of `fc`, and of the depth-0 key and value."""
    per_label: float
    """The cost of the target's distribution, and of the embedding's half of `fc`."""
    per_row: float
    """The cost of one chain's query, MLP and head."""
    per_later_row: float
    """The extra cost from depth 1 on: the state's half of `fc`, a key and a value."""
    per_score: float

    @classmethod
    def of(cls, draft: MtpDraft, config: DraftConfig) -> "Flops":
        spec = as_in_loss(draft.spec, config)
        attention = draft.layer.self_attn.named_parameters()
        key_value = sum(weight.numel() for name, weight in attention if name.startswith(("k", "v")))
        half_of_fc, head = spec.hidden_size**2, spec.hidden_size * spec.vocab_size
        teacher = 0 if config.token_loss == "hard_cross_entropy" else 2 * head
        return cls(
            per_token=6 * (2 * half_of_fc + key_value),
            per_label=teacher + 6 * half_of_fc * (config.guesses > 1),
            per_row=6 * (draft.active_weights() - 2 * half_of_fc - key_value) + 4 * head,
            per_later_row=6 * (half_of_fc + key_value),
            per_score=12 * spec.heads * spec.head_dim,
        )

    def context(self, length: int) -> float:
        return length * self.per_token

    def depth(self, depth: int, rows: float, scores: float) -> float:
        products = self.per_row + (self.per_later_row if depth else 0)
        return rows * products + (scores + rows * depth) * self.per_score


def activation_bytes(spec: MtpSpec, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
    """Estimates one micro-batch's peak memory on the torch path, if every token is supervised and no chain ends."""
    depth, vocabulary = config.guesses, as_in_loss(spec, config).vocab_size
    hidden, query, key = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    chains = min(max(config.chunk_rows // depth, 1), round(tokens * config.anchor_fraction))
    # A norm stores its input and its output for the backward pass, and on a CPU also a copy.
    norm = 3 if device_type == "cpu" else 2
    key_norm = norm - 1 if getattr(spec.layer_config, "use_qk_norm", spec.family.is_qwen) else 0
    query_extras = query * (key_norm + 3 * spec.family.is_qwen)  # A gate stores its input, sigmoid and product.
    mlp_stores, mlp_grads = _mlp_widths(spec)
    for_a_token = {
        "three norms and the stream's gradient": (3 * norm + 1) * hidden * itemsize,
        "the key and the value": (2 + key_norm) * key * itemsize,
        "their gradients, in fp32": 2 * key * 4,
    }
    for_a_row = {
        "four norms": 4 * norm * hidden,
        "the query, and attention's output before and after its slice": 3 * query + query_extras,
        "its own keys and values, on average": (depth - 1 + key_norm) * key,
        "the MLP": mlp_stores,
        "the loss's gradient": hidden,
    }
    for_a_chain = {
        "its rows": depth * sum(for_a_row.values()) * itemsize,
        "the embedding's half": (norm + 1) * hidden * itemsize,
        "the mask": (tokens - chains // 2) * itemsize,
        "logits that wait for their weights": config.weighs_prefixes * (depth - 1) * vocabulary * itemsize,
        "the target's distribution": 4 * vocabulary,
    }
    in_turn = {
        "one depth's logits": vocabulary * (chains * itemsize + 12 * min(chains, block_rows(vocabulary, device_type))),
        "the gradients in its MLP": chains * mlp_grads * itemsize,
        "those in its attention": tokens * (4 * query * itemsize + 4 * key),
    }
    in_chunk = max(chains * sum(for_a_chain.values()) + max(in_turn.values()), chains * 8 * vocabulary)
    return tokens * sum(for_a_token.values()) + in_chunk


def _mlp_widths(spec: MtpSpec) -> tuple[int, int]:
    """Returns how many elements one row stores in the MLP, and how many its gradients there have."""
    draft = skeleton(spec)
    mlp = draft.layer.mlp
    dense = sum(len(weight) for name, weight in mlp.named_parameters() if name.endswith("gate_proj.weight"))
    if not draft.has_experts:
        return 4 * dense, 3 * dense + spec.hidden_size
    hidden, inner, chosen = spec.hidden_size, spec.intermediate_size, spec.layer_config.num_experts_per_tok
    stored = 4 * dense + chosen * (hidden + 5 * inner) + 2 * hidden + 2 * len(mlp.gate.weight)
    return stored, chosen * (2 * hidden + 4 * inner)
