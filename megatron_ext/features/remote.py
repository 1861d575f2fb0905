"""Features from vLLM. This process then needs only the target's embedding, final norm and head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_ext.data.corpus import Corpus
from megatron_ext.errors import require
from megatron_ext.features.batch import Batch, Features
from megatron_ext.serving.states import StatesClient
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.model import States

_LEAST_PREDICTED = 0.5
"""Rounding and quantisation flip a near tie now and then. Another model or layer agrees on hardly any token."""


@dataclass(frozen=True)
class RemoteTarget:
    """The target in a server, whose states are the taps and then the last layer's output, before the final norm."""

    client: StatesClient
    frozen: EmbeddingAndHead
    tap_count: int

    def taps_of(self, states: Tensor) -> Tensor:
        """[tokens, layers, hidden], as the server gives them -> [tokens, taps x hidden]."""
        return states[:, :-1].flatten(1).to(self.frozen.embedding.dtype).contiguous()

    def read(self, tokens: list[int]) -> States:
        """One conversation's, on the host."""
        (states,) = self.client.read([tokens])
        return States(self.taps_of(states), self.normed(states[:, -1]).cpu())

    @torch.no_grad()
    def normed(self, last: Tensor) -> Tensor:
        assert self.frozen.final_norm is not None
        return self.frozen.final_norm(last.to(self.frozen.embedding))

    def require_same_model(self, url: str, prompt: list[int]) -> None:
        """Through our norm and head, the server's last states must predict the server's own greedy answer."""
        greedy = {"max_tokens": 24, "temperature": 0, "repetition_penalty": 1.0, "ignore_eos": True}
        completion = self.client.complete_at(url, prompt, greedy)
        require(completion.states.isfinite().all(), f"{url} gives hidden states that are not finite. Serve bfloat16.")
        last = completion.states[len(prompt) - 1 :, -1]
        predicted = self.frozen.head.top_tokens(self.normed(last)).cpu() == torch.tensor(completion.answer)
        require(
            predicted.float().mean() >= _LEAST_PREDICTED,
            f"The last hidden states from {url} predict {int(predicted.sum())} of its own {len(predicted)} tokens "
            f"through the target's head. It serves another model, or other layers. {self.client.advice}",
        )


@dataclass(frozen=True)
class RemoteFeatures:
    """The `FeatureSource` that has a server read each conversation, ahead of the step."""

    target: RemoteTarget
    corpus: Corpus

    def cost(self, length: int, supervised: int) -> float:
        return 2.0 * self.target.frozen.head.weight.numel() * supervised

    def fetch(self, conversations: Sequence[int]) -> Features:
        """`final` still lacks the norm, and `top` is empty."""
        embedding = self.target.frozen.embedding
        if not conversations:
            return Features.of_filler(self.target.tap_count, embedding.shape[1], embedding.dtype)
        read = self.target.client.read([self.corpus[index].tokens.tolist() for index in conversations])
        states = torch.cat(read)
        top = torch.zeros(len(states), dtype=torch.long)
        return Features(self.target.taps_of(states), states[:, -1].contiguous(), top)

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        states = States(batch.target_states.taps, self.target.normed(batch.target_states.final))
        features = Features.of(states, self.target.frozen.head, batch.supervised)
        return replace(batch, features=features), self.cost(len(batch.tokens), len(batch.supervised))
