"""What a drafting method provides. The stages know a method only through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.layers import Rotary
from megatron_ext.drafting.spec import Spec
from megatron_ext.errors import require
from megatron_ext.features.batch import Batch
from megatron_ext.features.source import Sample
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.hub import Source
from megatron_ext.target.served import ServedTarget


class Drafter(nn.Module, ABC):
    """A draft model. It trains no embedding, and reads the target's."""

    spec: Spec
    rotary: Rotary
    vocabulary: Tensor
    """The target's id for each row of `lm_head`."""
    lm_head: nn.Linear | None
    """None for a draft that reads the target's head too."""
    loss_rows: Tensor | None = None
    """The rows of a frozen head that the loss is over, if not all. The draft still guesses among them all."""
    brought_embedding: Tensor | None
    brought_head: Tensor | None
    """A published draft's copies of its first target's, if this target's differ. vLLM serves the draft with them."""

    def __init__(self, spec: Any, vocabulary: Tensor) -> None:
        """A subclass takes the same arguments, and starts with random weights."""
        super().__init__()
        self.spec = spec
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        self.register_buffer("brought_embedding", None, persistent=False)
        self.register_buffer("brought_head", None, persistent=False)

    @classmethod
    def from_weights(cls, spec: Any, vocabulary: Tensor, weights: dict[str, Tensor]) -> Self:
        with torch.device("meta"):
            draft = cls(spec, vocabulary)
        draft.load_state_dict(weights, assign=True)
        return draft

    def served_embedding(self, targets: Tensor) -> Tensor:
        return targets if self.brought_embedding is None else self.brought_embedding

    @abstractmethod
    def guess_at(
        self,
        frozen: EmbeddingAndHead,
        tokens: np.ndarray,
        aux_hidden_states: Tensor,
        anchors: np.ndarray,
        counts: Sequence[int],
    ) -> list[Tensor]:
        """For each of `counts`, the [anchors, count] target ids that an engine would get for one conversation.

        At anchor t the target has read up to token t and chosen token t + 1, and the guesses are for t + 2 onwards.
        A chain may be fed `tokens` in place of its own guesses, which differ only after its first miss.
        """

    @abstractmethod
    def passes(self, count: int) -> float:
        """How many times the draft's weights are read for `count` guesses."""

    def weights_read(self) -> int:
        """In one pass."""
        return sum(parameter.numel() for parameter in self.parameters())

    def heads(self) -> nn.Module | None:
        """What stays with AdamW under Muon, and takes `optimizer.head_lr`."""
        return self.lm_head


class Outline(NamedTuple):
    """A conversation's loss mask, and the seed for whatever is drawn for it in this step.

    Every rank has these for the whole step, without reading a file. No seed depends on the ranks.
    """

    mask: np.ndarray
    seed: Sequence[int]


class Seeded(NamedTuple):
    """One of this rank's conversations, and its seed."""

    example: Example
    seed: Sequence[int]

    @property
    def outline(self) -> Outline:
        return Outline(self.example.mask, self.seed)


class Objective(nn.Module, ABC):
    """A draft with its loss. `forward(batch)` gives `LossSums`, from plain modules and plain autograd.

    megatron-core waits for a gradient for every trained parameter, so even an empty batch must reach them all.
    """

    draft: Drafter
    runs_own_backward: ClassVar[bool] = False
    """If true, it is called as `forward(batch, loss_scale)`, and applies fp16's loss scale to its gradients itself."""
    fsdp_units: ClassVar[tuple[type[nn.Module], ...]] = ()
    """The modules that FSDP gathers one at a time, each called once a pass. With none, it gathers the whole draft."""

    @abstractmethod
    def cost(self, length: int, supervised: int) -> float:
        """About the FLOPs of training on one conversation, for balancing ranks."""

    @abstractmethod
    def plan(self, step: Sequence[Outline], packs: Iterable[Sequence[Seeded]]) -> Iterator[Batch]:
        """A batch on the host for each of this rank's packs. The loss is divided by counts over the whole `step`."""


class Method[S: Spec, D: Drafter](ABC):
    """A kind of draft: how to build, train, store and serve it."""

    name: ClassVar[str]
    """Its value of `draft.method`."""
    title: ClassVar[str]
    draft_type: type[D]
    spec_type: type[S]
    """A field that is added to it needs a default, which must describe the drafts that were stored without it."""
    lacks: ClassVar[tuple[str, ...]] = ()
    """The `draft` keys of other methods' features."""
    config_keys: ClassVar[frozenset[str] | None]
    """The keys of a `config.json` that `read_spec` and `read` follow, beyond the layers' shape.

    None if the engines build the draft from the target's config.
    """

    def is_in(self, target: TargetFiles) -> bool:
        """Whether the target ships with a draft of this method, which may still be of a kind that is refused."""
        return False

    @abstractmethod
    def new_spec(self, target: TargetFiles, config: DraftConfig) -> S: ...

    def stored_spec(self, stored: dict[str, Any]) -> S:
        """From a checkpoint's manifest, of this release or an earlier one."""
        unknown = sorted(stored.keys() - {field.name for field in fields(self.spec_type)})
        require(not unknown, f"The checkpoint's draft has {unknown}, which this release lacks. Upgrade to open it.")
        return self.spec_type(**stored)

    def warm_spec(self, published: S, config: DraftConfig) -> S:
        """For training on from a draft with that spec."""
        return published

    def spec_beside(self, spec: S, target: TargetFiles) -> S:
        """That of an exported or published draft, as an engine builds it for this target."""
        return spec

    def draft_beside(self, draft: D, spec: S, target: TargetFiles) -> D:
        """The draft that `read` gave, with the spec that it has for this target and this run."""
        draft.spec = spec
        return draft

    def spec_for_data(self, spec: S, uses: np.ndarray, embedding: Tensor) -> S:
        """May settle what depends on the corpus. `uses` says how often it has each token, supervised or not."""
        return spec

    def initialise(self, draft: D, frozen: EmbeddingAndHead, sample: Sample, config: DraftConfig) -> None:
        """May set a new draft's weights from the data."""
        return None

    @abstractmethod
    def objective(self, draft: D, frozen: EmbeddingAndHead, config: DraftConfig) -> Objective: ...

    @abstractmethod
    def activation_bytes(self, spec: S, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
        """The most that one micro-batch holds, besides the weights and their gradients."""

    @abstractmethod
    def export(self, draft: D, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
        """Writes what the engines load beside `target`, in `dtype`, inside `publishing.folders.exporting`."""

    @abstractmethod
    def recognises(self, config: dict[str, Any]) -> bool:
        """Whether a draft with this `config.json` is one of this method's."""

    def fetch(self, source: Source, cache: Path, target_layers: int) -> Path:
        """A folder with a draft's config and its weights alone. One that has to be made goes in `cache`."""
        return source.with_weights(["config.json"])

    @abstractmethod
    def read_spec(self, folder: Path, target_layers: int) -> S:
        """Of an exported or published draft, from its `config.json` alone."""

    @abstractmethod
    def read(self, folder: Path, target_layers: int, embedding: Tensor, head: Tensor | None = None) -> D:
        """In fp32, on the host. `embedding` and `head` are the target's, and a draft with no head gets that one."""

    @abstractmethod
    def serve_commands(self, spec: S, target: ServedTarget, draft: str, count: int) -> list[str]:
        """A shell line for each engine, vLLM's first. For one that can't serve the draft, a comment that says why."""
