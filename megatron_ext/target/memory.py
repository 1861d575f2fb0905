"""Estimates the memory that the target needs besides its weights, from its config alone."""

from typing import Any

from megatron_ext.target.attention import scores_per_block
from megatron_ext.target.embedding_and_head import logits_per_chunk
from megatron_ext.target.files import TargetFiles, attention_layers, head_dim_of
from megatron_ext.target.size import experts_per_token, measure


class TargetMemory:
    """An estimate for one device, on the torch path. The fused path holds a little less."""

    def __init__(self, files: TargetFiles, device_type: str) -> None:
        self._config, self.device_type, self._item = files.config, device_type, files.dtype(device_type).itemsize
        self.vocab_size = files.config.vocab_size
        self._layers, own = attention_layers(files.model_config).values(), files.settings.attention
        size, capped = measure(files), getattr(files.config, "attn_logit_softcapping", None)
        self._eager = own == "eager" or (own is None and not size.takes_our_attention)
        self._score_block = scores_per_block(device_type) if size.has_sinks or capped else 0

    def reading(self, tokens: int, longest: int, taps: int) -> int:
        """Returns the peak bytes of a pass over `tokens`, in conversations up to `longest`, without its results."""
        config, item = self._config, self._item
        if self._eager:  # The scores, their softmax in fp32, and a mask.
            scores = longest**2 * (config.num_attention_heads * (2 * item + 4) + item)
        else:
            scores = min(self._score_block, config.num_attention_heads * longest**2) * (4 + item)
        logits = min(logits_per_chunk(self.device_type), tokens * config.vocab_size) * item
        return max(tokens * self.per_token(taps) + scores, logits)

    def per_token(self, taps: int) -> int:
        """Returns a pass's bytes per token: the auxiliary hidden states, four residual states and one layer's peak."""
        widest = max(max(_attention_values(layer), _mlp_values(layer)) for layer in self._layers)
        return ((taps + 4) * self._config.hidden_size + widest) * self._item

    def cached_token(self) -> int:
        """Returns the KV cache's bytes per token. Sliding-window layers keep all their keys too."""
        return sum(2 * _kv_width(layer) for layer in self._layers) * self._item


def _query_width(layer: Any) -> int:
    return layer.num_attention_heads * head_dim_of(layer)


def _kv_width(layer: Any) -> int:
    return (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads) * head_dim_of(layer)


def _attention_values(layer: Any) -> int:
    """Returns the elements per token at attention's peak, when RoPE holds four copies of the queries."""
    return 4 * _query_width(layer) + 3 * _kv_width(layer)


def _mlp_values(layer: Any) -> int:
    """Returns the elements per token at the MLP's peak: the gate, the up projection and their product.

    A mixture of experts also copies a token's state to each chosen expert and back.
    """
    width = getattr(layer, "intermediate_size", None)
    width = width if isinstance(width, int) else 4 * layer.hidden_size
    expert = getattr(layer, "moe_intermediate_size", None) or width
    return max(3 * width, experts_per_token(layer) * (8 * expert + 3 * layer.hidden_size))
