"""An MTP head's layer in the training-time test."""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.drafting import ttt
from megatron_ext.drafting.chain_plan import Chunk
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.wgrad import Weights
from megatron_ext.features.batch import Batch
from megatron_ext.kernels.paths import Kernels
from megatron_ext.mtp.attention import GroupedAttention, LatentAttention
from megatron_ext.mtp.mlp import Mlp
from megatron_ext.mtp.spec import MtpSpec


class Unroll(ttt.Unroll):
    """The shared part of the unroll: each token's input row, and that row's key and value.

    A row is made from the target's state and the next token's embedding.
    """

    def __init__(
        self,
        draft: Drafter,
        embedding: Tensor,
        batch: Batch,
        aux_hidden_states: Tensor,
        final: Tensor,
        depth: int,
        kernels: Kernels,
    ) -> None:
        """`final` is the target's last hidden state, after the final norm."""
        self.spec = spec = cast(MtpSpec, draft.spec)
        weights = Weights(draft, spec.layer_config.rms_norm_eps, kernels, norm_offset=int(spec.family.is_qwen))
        super().__init__(weights, batch, draft.rotary, depth, kernels)
        attention = LatentAttention if spec.family.has_latent_attention else GroupedAttention
        self.attention = attention(draft.get_submodule("layer.self_attn"), weights, spec, kernels)
        self.mlp = Mlp(draft.get_submodule("layer.mlp"), weights, kernels)
        self.embedding = embedding

        self.stream = self.from_token(self._next_embeddings(aux_hidden_states)) + self.from_state(final)
        normed = weights.norm("layer.input_layernorm", self.stream)
        self.share(*self.attention.key_and_value(normed, self.angles[batch.positions]))

    def chains(self, chunk: Chunk) -> "Chains":
        return Chains(self, chunk)

    def from_token(self, embeddings: Tensor) -> Tensor:
        """Returns the embedding's half of `fc`'s output."""
        normed = self.weights.norm("pre_fc_norm_embedding", embeddings.to(self.dtype))
        return self.weights["fc"][:, : self.spec.hidden_size](normed)

    def from_state(self, states: Tensor) -> Tensor:
        normed = self.weights.norm("pre_fc_norm_hidden", states.to(self.dtype))
        return self.weights["fc"][:, self.spec.hidden_size :](normed)

    def _next_embeddings(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns each next token's embedding.

        A conversation's last token gets the next conversation's first, which is harmless since no chain sees that row.
        """
        spec, tokens = self.spec, self.batch.tokens
        embeddings = F.embedding(tokens, self.embedding)
        if (image_token := spec.image_token_id) is not None:
            embeddings = torch.where(
                (tokens == image_token)[:, None], aux_hidden_states[:, : spec.hidden_size], embeddings
            )
        embeddings = embeddings.roll(-1, 0)
        return embeddings * (self.batch.positions > 0)[:, None] if spec.family.hides_first_token else embeddings


class Chains(ttt.Chains):
    """An MTP head's chains. From depth 1 on, each makes its input from its last output and its next token."""

    def __init__(self, unroll: Unroll, chunk: Chunk) -> None:
        super().__init__(unroll, chunk)
        self._unroll = unroll

    @cached_property
    def _from_token(self) -> Tensor:
        """The embedding's half of `fc`'s output, which is the same at every depth, only shifted."""
        unroll = self._unroll
        return unroll.from_token(F.embedding(unroll.batch.tokens[self.chunk.labelled], unroll.embedding))

    def run_layers(self, feature: Tensor, places: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        unroll, attention, weights = self._unroll, self._unroll.attention, self._unroll.weights
        rows = self._from_token.index_select(0, places) + unroll.from_state(feature) if self.depth else feature
        normed = weights.norm("layer.input_layernorm", rows)
        query, gate = attention.query(normed, angles)
        own = attention.key_and_value(normed, angles) if self.depth else ()
        attended = attention.output(self.attend(0, query, *own), gate)
        inner, residual = weights.add_norm("layer.post_attention_layernorm", attended, rows)
        output, _ = weights.add_norm("norm", unroll.mlp(inner), residual)
        return output, output
