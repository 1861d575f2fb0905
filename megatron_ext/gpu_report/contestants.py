"""The interface for timing one draft step with the paper's objective, and our own implementation of it.

The other trainers, the peers, are in `benchmarks/peers.py`. Each class imports only its own package, since the
benchmarks run a peer in an environment that lacks our libraries.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from megatron_ext.gpu_report.cases import Case, Conversation

DEPTH_DECAY = 0.8


class Contestant(ABC):
    """A trainer's draft and loss, loaded with a case's weights."""

    batchings: ClassVar[tuple[str, ...]] = ("together", "one by one")
    module: Any

    def __init__(self, case: Case, depth: int, kernels: str | None = None) -> None:
        self.case, self.depth, self.kernels = case, depth, kernels or self.kernel_choices(case.device)[0]

    @staticmethod
    @abstractmethod
    def kernel_choices(device: str) -> list[str]:
        """Returns the names of the trainer's attention kernels that may be the fastest on this device."""

    @abstractmethod
    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        """Returns a batch on the device. This is a data loader's work, and is not timed."""

    @abstractmethod
    def loss(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def named(self) -> dict[str, Tensor]:
        """Returns the trained weights, by their names in our export."""

    def batches(self, conversations: Sequence[Conversation], batching: str = "together") -> list[Any]:
        packs = [conversations] if batching == "together" else [[one] for one in conversations]
        return [self.prepare(pack) for pack in packs]

    def step(self, batches: Sequence[Any]) -> None:
        """Runs the forward and backward pass."""
        self.module.zero_grad()
        for batch in batches:
            (self.loss(batch) / len(batches)).backward()

    def gradient(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.named().items() if weight.grad is not None}


class Ours(Contestant):
    """Our step. Its time includes computing the target's distribution, which Automodel is given."""

    batchings = ("together",)

    def __init__(self, case: Case, depth: int, kernels: str | None = None, chunk_rows: int | None = None) -> None:
        from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head

        super().__init__(case, depth, kernels)
        weights = {name: case.placed(weight).clone() for name, weight in case.weights.items()}
        frozen = EmbeddingAndHead(case.placed(case.embedding), Head(case.placed(case.head)))
        settings = {"depth": depth, "kernels": self.kernels} | ({"chunk_rows": chunk_rows} if chunk_rows else {})
        self.module = self._objective(frozen, weights, **settings).to(case.device)

    def _objective(self, frozen: Any, weights: dict[str, Tensor], **settings: Any) -> Any:
        from megatron_ext.drafting.config import DraftConfig
        from megatron_ext.eagle3.model import Eagle3Draft
        from megatron_ext.eagle3.objective import Eagle3Objective
        from megatron_ext.eagle3.spec import Eagle3Spec

        draft = Eagle3Draft.from_weights(Eagle3Spec(**self.case.spec), self.case.vocabulary, weights)
        return Eagle3Objective(draft, frozen, DraftConfig(**settings, chain_top_k=None, depth_decay=DEPTH_DECAY))

    @staticmethod
    def kernel_choices(device: str) -> list[str]:
        return ["triton", "torch"] if device == "cuda" else ["torch"]

    def prepare(self, conversations: Sequence[Conversation]) -> Any:
        return plan_batch(self.module, conversations, self.case)

    def loss(self, batch: Any) -> Tensor:
        return self.module(batch).loss

    def named(self) -> dict[str, Tensor]:
        return dict(self.module.draft.named_parameters())


def plan_batch(objective: Any, conversations: Sequence[Conversation], case: Case) -> Any:
    """Returns a batch for one of our objectives, with its features, on the case's device."""
    from megatron_ext.data.chat.rows import Example
    from megatron_ext.drafting.protocols import Seeded
    from megatron_ext.features.batch import Features

    pack = [Seeded(Example(one.tokens.numpy(), one.mask.numpy()), [0]) for one in conversations]
    (batch,) = objective.plan([one.outline for one in pack], [pack])
    parts = (torch.cat([getattr(one, name) for one in conversations]) for name in ("aux_hidden_states", "final", "top"))
    return replace(batch, features=Features(*map(case.placed, parts))).to(torch.device(case.device))
