"""The draft's weights, under the names that the engines load, and its forward pass as they run it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megatron_ext.drafting.layers import GatedMlp, Rotary
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.ttt import lone_conversation
from megatron_ext.eagle3.spec import Eagle3Spec
from megatron_ext.eagle3.ttt import Unroll
from megatron_ext.kernels.paths import TORCH
from megatron_ext.kernels.torch_elementwise import rotate
from megatron_ext.target.embedding_and_head import EmbeddingAndHead


class _Attention(nn.Module):
    def __init__(self, spec: Eagle3Spec, width: int) -> None:
        super().__init__()
        self.q_proj = nn.Linear(width, spec.heads * spec.head_dim, bias=False)
        self.k_proj = nn.Linear(width, spec.kv_heads * spec.head_dim, bias=False)
        self.v_proj = nn.Linear(width, spec.kv_heads * spec.head_dim, bias=False)
        self.o_proj = nn.Linear(spec.heads * spec.head_dim, spec.hidden_size, bias=False)


class _Layer(nn.Module):
    """A decoder layer. The first takes the embedding and the feature, concatenated. The others are Llama layers."""

    def __init__(self, spec: Eagle3Spec, first: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.eps)
        if first:
            self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.eps)
        self.self_attn = _Attention(spec, (1 + first) * spec.hidden_size)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.eps)
        self.mlp = GatedMlp(spec.hidden_size, spec.intermediate_size)


class Eagle3Draft(Drafter):
    """The EAGLE-3 draft: Llama layers and a pruned head. Training goes through `ttt`, and not through `forward`."""

    lm_head: nn.Linear
    spec: Eagle3Spec

    def __init__(self, spec: Eagle3Spec, vocabulary: Tensor) -> None:
        super().__init__(spec, vocabulary)
        self.rotary = Rotary(spec.head_dim, spec.max_positions, spec.rope)
        hidden, taps = spec.hidden_size, len(spec.taps)
        self.input_norm = nn.RMSNorm(taps * hidden, spec.eps) if spec.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, spec.eps) if spec.fc_norm else nn.Identity() for _ in spec.taps)
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.midlayer = _Layer(spec, first=True)
        self.layers = nn.ModuleDict({str(index): _Layer(spec, first=False) for index in range(1, spec.layers)})
        self.norm = nn.RMSNorm(hidden, spec.eps)
        self.lm_head = nn.Linear(hidden, spec.vocab_size, bias=False)

    def guess_at(
        self,
        frozen: EmbeddingAndHead,
        tokens: np.ndarray,
        aux_hidden_states: Tensor,
        anchors: np.ndarray,
        counts: Sequence[int],
    ) -> list[Tensor]:
        chunks = unrolled_logits(
            self, self.served_embedding(frozen.embedding), tokens, aux_hidden_states, anchors, max(counts)
        )
        longest = torch.cat([self.vocabulary[logits.max(-1).indices] for logits in chunks])
        return [longest[:, :count] for count in counts]

    def passes(self, count: int) -> float:
        return count

    def fc_inputs(self, aux_hidden_states: Tensor) -> Tensor:
        """Applies whichever input norms the draft has to hidden states of [..., taps x hidden]."""
        parts = self.input_norm(aux_hidden_states).chunk(len(self.fc_norm), -1)
        return torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)

    def forward(
        self, embeddings: Tensor, features: Tensor, positions: Tensor, visible: Tensor, cache: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the head's input and the next step's feature, both [rows, new, hidden].

        `visible` is [rows, new, slots], over the slots of the transformers `cache` with the new ones added.
        """
        normed = self.midlayer.hidden_norm(features)
        inputs = torch.cat([self.midlayer.input_layernorm(embeddings), normed], -1)
        hidden, angles = normed if self.spec.norm_before_residual else features, self.rotary(positions, normed.dtype)
        layer: Any
        for index, layer in enumerate([self.midlayer, *self.layers.values()]):
            attention, inputs = layer.self_attn, layer.input_layernorm(hidden) if index else inputs
            query, key, value = (
                projection(inputs).unflatten(-1, (-1, self.spec.head_dim))
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            keys, values = cache.update(rotate(key, angles).transpose(1, 2), value.transpose(1, 2), index)
            hidden = hidden + attention.o_proj(_attend_grouped(rotate(query, angles), keys, values, visible).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output = self.norm(hidden)
        return output, output if self.spec.norm_output else hidden


@torch.no_grad()
def unrolled_logits(
    draft: Eagle3Draft,
    embedding: Tensor,
    tokens: np.ndarray,
    aux_hidden_states: Tensor,
    anchors: np.ndarray,
    depth: int,
) -> Iterator[Tensor]:
    """Yields the logits of one conversation's chains, as [chains, depth, draft vocabulary], a chunk at a time."""
    batch = lone_conversation(tokens, embedding.device)
    unroll = Unroll(draft, embedding, batch, aux_hidden_states.to(embedding.device), depth, TORCH)
    yield from map(draft.lm_head, unroll.outputs(anchors, depth))


def _attend_grouped(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Attends from queries of [rows, new, heads, head_dim] to keys and values of [rows, kv_heads, slots, head_dim].

    CUDA's fused kernel for masked attention takes no grouped keys, so torch would fall back on its slow one. The
    key-value heads therefore act as the batch, and their groups as the heads, which copies no key.
    """
    rows, kv_heads = keys.shape[:2]
    query = query.transpose(1, 2).unflatten(1, (kv_heads, -1)).flatten(0, 1)
    keys, values = (part.flatten(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for part in (keys, values))
    attended = F.scaled_dot_product_attention(query, keys, values, visible.repeat_interleave(kv_heads, 0)[:, None])
    return attended.unflatten(0, (rows, kv_heads)).flatten(1, 2).transpose(1, 2)
