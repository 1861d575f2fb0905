"""The interface of a drafting method. The stages know a method only through these classes."""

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
    """The draft's own head, or None if the draft uses the target's."""
    loss_rows: Tensor | None = None
    """The rows of a frozen head that the loss is computed over, or None for all. Drafting always uses all rows."""
    brought_embedding: Tensor | None
    brought_head: Tensor | None
    """A published draft's own embedding and head, kept if they differ from this target's. vLLM serves with them."""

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
        """Returns, for each of `counts`, the draft tokens that an engine would get, as [anchors, count] target ids.

        At anchor t the target has read up to token t and chosen token t + 1, so the draft tokens are for t + 2 onwards.
        A chain may be fed `tokens` in place of its own draft tokens, since they differ only after the first rejection.
        """

    @abstractmethod
    def passes(self, count: int) -> float:
        """Returns how many times the draft's weights are read to propose `count` draft tokens."""

    def weights_read(self) -> int:
        """Returns the number of parameters read per draft forward pass."""
        return sum(parameter.numel() for parameter in self.parameters())

    def heads(self) -> nn.Module | None:
        """Returns the output layers, which take `optimizer.head_lr` and stay with AdamW when the rest uses Muon."""
        return self.lm_head


class Outline(NamedTuple):
    """A conversation's loss mask, and the seed for its random choices in this step.

    Every rank has these for the whole step, without reading a file. No seed depends on the number of ranks.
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
    """A true value makes the call `forward(batch, loss_scale)`, which then applies fp16's loss scale itself."""
    fsdp_units: ClassVar[tuple[type[nn.Module], ...]] = ()
    """The modules that FSDP gathers one at a time, each called once a pass. By default it gathers the whole draft."""

    @abstractmethod
    def cost(self, length: int, supervised: int) -> float:
        """Estimates the FLOPs of training on one conversation, for balancing ranks."""

    @abstractmethod
    def plan(self, step: Sequence[Outline], packs: Iterable[Sequence[Seeded]]) -> Iterator[Batch]:
        """Yields a host batch for each of this rank's packs. The loss is divided by counts over the whole `step`."""


class Method[S: Spec, D: Drafter](ABC):
    """A kind of draft: how to build, train, store and serve it."""

    name: ClassVar[str]
    """The value of `draft.method` that selects this method."""
    title: ClassVar[str]
    draft_type: type[D]
    spec_type: type[S]
    """The spec's dataclass. A new field needs a default that describes the drafts stored without it."""
    lacks: ClassVar[tuple[str, ...]] = ()
    """The `draft` keys that belong to other methods, and don't apply to this one."""
    config_keys: ClassVar[frozenset[str] | None]
    """The keys of a `config.json` that `read_spec` and `read` follow, beyond the layers' shape.

    The value is None if the engines build the draft from the target's config.
    """

    @property
    def served_as(self) -> str:
        """The method under which the engines serve this draft, as in vLLM's `--speculative-config`."""
        return self.name

    def is_in(self, target: TargetFiles) -> bool:
        """Returns whether the target ships with a draft of this method, even one of a kind that is unsupported."""
        return False

    @abstractmethod
    def new_spec(self, target: TargetFiles, config: DraftConfig) -> S: ...

    def conventional_taps(self, target_layers: int) -> list[int] | None:
        """Returns the taps that engines and other trainers assume, if those aren't a new draft's."""
        return None

    def stored_spec(self, stored: dict[str, Any]) -> S:
        """Rebuilds the spec from a checkpoint's manifest, of this release or an earlier one."""
        unknown = sorted(stored.keys() - {field.name for field in fields(self.spec_type)})
        require(not unknown, f"The checkpoint's draft has {unknown}, which this release lacks. Upgrade to open it.")
        return self.spec_type(**stored)

    def warm_spec(self, published: S, config: DraftConfig) -> S:
        """Returns the spec with which to continue training a draft that has the `published` spec."""
        return published

    def spec_beside(self, spec: S, target: TargetFiles) -> S:
        """Returns the spec of an exported or published draft, as an engine would build it for this target."""
        return spec

    def draft_beside(self, draft: D, spec: S, target: TargetFiles) -> D:
        """Adapts the draft that `read` returned to the spec that it has for this target and this run."""
        draft.spec = spec
        return draft

    def spec_for_data(self, spec: S, uses: np.ndarray, embedding: Tensor) -> S:
        """Returns the spec with any fields that depend on the corpus filled in.

        `uses` counts how often each token occurs in the corpus, supervised or not.
        """
        return spec

    def initialise(self, draft: D, frozen: EmbeddingAndHead, sample: Sample, config: DraftConfig) -> None:
        """Sets a new draft's weights from the data. By default they stay random."""
        return None

    @abstractmethod
    def objective(self, draft: D, frozen: EmbeddingAndHead, config: DraftConfig) -> Objective: ...

    @abstractmethod
    def activation_bytes(self, spec: S, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
        """Estimates the peak memory of one micro-batch, without the weights and their gradients."""

    @abstractmethod
    def export(self, draft: D, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
        """Writes what the engines load beside `target`, in `dtype`, inside `publishing.folders.exporting`."""

    @abstractmethod
    def recognises(self, config: dict[str, Any]) -> bool:
        """Returns whether a draft with this `config.json` belongs to this method."""

    def fetch(self, source: Source, cache: Path, target_layers: int) -> Path:
        """Returns a folder with only the draft's config and weights. If one has to be made, it goes in `cache`."""
        return source.with_weights(["config.json"])

    @abstractmethod
    def read_spec(self, folder: Path, target_layers: int) -> S:
        """Reads the spec of an exported or published draft, from its `config.json` alone."""

    @abstractmethod
    def read(self, folder: Path, target_layers: int, embedding: Tensor, head: Tensor | None = None) -> D:
        """Reads an exported or published draft, in fp32 on the host.

        `embedding` and `head` are the target's. A draft that has no head gets the target's.
        """

    @abstractmethod
    def serve_commands(self, spec: S, target: ServedTarget, draft: str, count: int) -> list[str]:
        """Returns a shell command for each engine, vLLM's first, or a comment on why it can't serve the draft."""
