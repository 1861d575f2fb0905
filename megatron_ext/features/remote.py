"""Features from vLLM. This process then needs only the target's embedding, final norm and head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_ext.data.chat.images import ImageFormat, Images
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.errors import require
from megatron_ext.features.batch import Batch, Features
from megatron_ext.serving.prompts import EnginePrompt
from megatron_ext.serving.states import StatesClient
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.model import States

_LEAST_PREDICTED = 0.5
"""The least share of tokens that must agree. Rounding flips a few near ties, but a wrong model agrees on almost none.
"""


@dataclass(frozen=True)
class RemoteTarget:
    """The target in a server, which returns the auxiliary hidden states and then the last layer's unnormed output.

    If that output is also an auxiliary hidden state, it is returned only once.
    """

    client: StatesClient
    frozen: EmbeddingAndHead
    tap_count: int
    image_format: ImageFormat | None = None

    def prompt(self, tokens: list[int], images: Images = ()) -> EnginePrompt:
        return EnginePrompt.of(tokens, images, self.image_format)

    def taps_of(self, states: Tensor) -> Tensor:
        """Returns the auxiliary hidden states, [tokens, taps x hidden], from the server's [tokens, layers, hidden]."""
        return states[:, : self.tap_count].flatten(1).to(self.frozen.embedding.dtype).contiguous()

    def read(self, tokens: list[int], images: Images = ()) -> States:
        """Returns one conversation's states, on the host."""
        states = self.read_packed([self.prompt(tokens, images)])
        return States(states.aux_hidden_states, self.normed(states.final).cpu())

    def read_packed(self, conversations: Sequence[EnginePrompt]) -> States:
        """Returns packed states, with `final` still unnormed. Each value is copied once, into pinned memory."""
        embedding, lengths = self.frozen.embedding, [len(one.tokens) for one in conversations]
        aux_hidden_states, final = (
            torch.empty(sum(lengths), layers, embedding.shape[1], dtype=embedding.dtype, pin_memory=embedding.is_cuda)
            for layers in (self.tap_count, 1)
        )
        places = zip(aux_hidden_states.split(lengths), final.split(lengths), strict=True)
        for (aux_part, final_part), states in zip(places, self.client.read(conversations), strict=True):
            aux_part.copy_(states[:, : self.tap_count])
            final_part.copy_(states[:, -1:])
        return States(aux_hidden_states.flatten(1), final.flatten(1))

    @torch.no_grad()
    def normed(self, last: Tensor) -> Tensor:
        assert self.frozen.final_norm is not None
        return self.frozen.final_norm(last.to(self.frozen.embedding))

    def require_same_model(self, url: str, prompt: list[int]) -> None:
        """Checks that the server's last states, through our norm and head, predict the server's own greedy answer."""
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
        """Reads the states from the server. `final` is still unnormed, and `top` is zeros, until `finish`."""
        embedding = self.target.frozen.embedding
        if not conversations:
            return Features.of_filler(self.target.tap_count, embedding.shape[1], embedding.dtype)
        rows = (self.corpus[index] for index in conversations)
        states = self.target.read_packed([self.target.prompt(row.tokens.tolist(), row.images) for row in rows])
        return Features(states.aux_hidden_states, states.final, torch.zeros(len(states.final), dtype=torch.long))

    def finish[B: Batch](self, batch: B) -> tuple[B, float]:
        states = States(batch.target_states.aux_hidden_states, self.target.normed(batch.target_states.final))
        features = Features.of(states, self.target.frozen.head, batch.supervised)
        return replace(batch, features=features), self.cost(len(batch.tokens), len(batch.supervised))
