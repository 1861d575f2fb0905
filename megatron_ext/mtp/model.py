"""The head's weights, in transformers' own layer for its family, and its forward pass as vLLM runs it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.drafting.layers import Rotary, rope_like
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.ttt import lone_conversation
from megatron_ext.kernels.paths import TORCH
from megatron_ext.mtp.spec import MtpSpec
from megatron_ext.mtp.ttt import Unroll
from megatron_ext.target.embedding_and_head import EmbeddingAndHead


class MtpDraft(Drafter):
    """One decoder layer between the target's embedding and head. Training goes through `ttt`, and not `forward`."""

    lm_head = None
    spec: MtpSpec

    def __init__(self, spec: MtpSpec, vocabulary: Tensor) -> None:
        super().__init__(spec, vocabulary)
        family, config, hidden = spec.family, spec.layer_config, spec.hidden_size
        norm = family.class_named("RMSNorm")
        self.rotary = Rotary(spec.rotary_dim, config.max_position_embeddings, rope_like(config))
        self.pre_fc_norm_embedding = norm(hidden, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(hidden, config.rms_norm_eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layer: Any = family.class_named("DecoderLayer")(config, 0 if family.is_qwen else spec.target_layers)
        self.norm = norm(hidden, config.rms_norm_eps)
        for module in self.layer.modules():  # transformers leaves latent attention's norms at 1e-6, and vLLM doesn't.
            if hasattr(module, "variance_epsilon"):
                module.variance_epsilon = config.rms_norm_eps
        if self.has_experts:
            self._set_up_experts()

    def _set_up_experts(self) -> None:
        router, experts = self.layer.mlp.gate, self.layer.mlp.experts
        for weight in (router.weight, *experts.parameters()):
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        if self.has_router_bias:  # As a buffer, the bias would be cast to the weights' dtype.
            del router.e_score_correction_bias
            bias = self.spec.router_bias or [0.0] * len(router.weight)
            router.e_score_correction_bias = torch.tensor(bias, dtype=torch.float32, device="cpu")

    @property
    def has_experts(self) -> bool:
        return hasattr(self.layer.mlp, "experts")

    @property
    def has_router_bias(self) -> bool:
        return self.has_experts and hasattr(self.layer.mlp.gate, "e_score_correction_bias")

    def guess_at(
        self,
        frozen: EmbeddingAndHead,
        tokens: np.ndarray,
        aux_hidden_states: Tensor,
        anchors: np.ndarray,
        counts: Sequence[int],
    ) -> list[Tensor]:
        chunks = self.unrolled(frozen, tokens, aux_hidden_states, anchors, max(counts))
        longest = torch.cat([frozen.head.top_tokens(outputs.flatten(0, 1)) for outputs in chunks]).view(-1, max(counts))
        return [longest[:, :count] for count in counts]

    @torch.no_grad()
    def unrolled(
        self, frozen: EmbeddingAndHead, tokens: np.ndarray, aux_hidden_states: Tensor, anchors: np.ndarray, depth: int
    ) -> Iterator[Tensor]:
        """Yields the head's inputs for one conversation's chains, as [chains, depth, hidden], a chunk at a time."""
        assert frozen.final_norm is not None
        aux_hidden_states = aux_hidden_states.to(frozen.embedding)
        final = frozen.final_norm(aux_hidden_states[:, -self.spec.hidden_size :])
        batch = lone_conversation(tokens, aux_hidden_states.device)
        yield from Unroll(self, frozen.embedding, batch, aux_hidden_states, final, depth, TORCH).outputs(anchors, depth)

    def passes(self, count: int) -> float:
        return count

    def weights_read(self) -> int:
        return self.active_weights() + self.spec.target_vocab_size * self.spec.hidden_size

    def active_weights(self) -> int:
        """Returns the number of parameters that one token passes through."""
        total = sum(weight.numel() for weight in self.parameters())
        if not self.has_experts:
            return total
        one_expert = sum(weight[0].numel() for weight in self.layer.mlp.experts.parameters())
        idle = len(self.layer.mlp.gate.weight) - self.spec.layer_config.num_experts_per_tok
        return total - idle * one_expert

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        """Runs the head. Row t joins the embedding of token t + 1 with the state at t.

        All tensors are [rows, hidden], on the host. The result is the input of the target's head, and also the state
        for the next draft token.
        """
        family, positions = self.spec.family, torch.arange(len(states))
        if family.hides_first_token:
            embeddings = embeddings * (positions > 0)[:, None]
        rows = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1))[None]
        rotary = family.class_named(family.rotary_class)(self.spec.layer_config)
        angles = rotary(rows, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions[None])
        causal = torch.full((1, 1, len(states), len(states)), -torch.inf, dtype=rows.dtype).triu(1)
        return self.norm(self.layer(rows, position_embeddings=angles, attention_mask=causal)[0])
