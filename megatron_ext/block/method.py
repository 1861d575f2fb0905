"""The `Method`s through which the stages use DSpark, DFlash and DFlash 2."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.block import cost, markov, published
from megatron_ext.block.export import export_draft
from megatron_ext.block.launch_lines import launch_lines
from megatron_ext.block.model import BlockDraft
from megatron_ext.block.objective import BlockObjective
from megatron_ext.block.selector_start import fit_selector_start
from megatron_ext.block.spec import BlockSpec, as_dflash2, spec_for, unused_token
from megatron_ext.block.start import fit_start
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.fitting import Transitions, sample_tokens
from megatron_ext.drafting.protocols import Method
from megatron_ext.drafting.spec import as_in_loss
from megatron_ext.errors import require
from megatron_ext.features.source import Sample
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.served import ServedTarget


class _BlockMethod(Method[BlockSpec, BlockDraft]):
    draft_type = BlockDraft
    spec_type = BlockSpec
    lacks = ("fc_norm", "norm_output")
    config_keys = published.CONFIG_KEYS

    def new_spec(self, target: TargetFiles, config: DraftConfig) -> BlockSpec:
        return spec_for(target, config, dspark=self.name == "dspark")

    def warm_spec(self, published: BlockSpec, config: DraftConfig) -> BlockSpec:
        asked, found = config.block.mask_token_id, published.mask_token_id
        require(asked in (None, found), f"draft.block.mask_token_id={asked}, but {config.path} has {found}. Remove it.")
        return replace(published, depth=config.depth or published.depth)

    def spec_for_data(self, spec: BlockSpec, uses: np.ndarray, embedding: Tensor) -> BlockSpec:
        return spec if spec.mask_token_id is not None else replace(spec, mask_token_id=unused_token(uses, embedding))

    def initialise(self, draft: BlockDraft, frozen: EmbeddingAndHead, sample: Sample, config: DraftConfig) -> None:
        if config.attention_init == "copying":
            transitions = Transitions.of(sample.batches(sample_tokens(draft.spec.hidden_size)))
            fit_start(draft.to(frozen.embedding.device), frozen, transitions)
            if draft.candidate_selector:
                fit_selector_start(draft, frozen.embedding, transitions)
            if draft.bigram_factors():
                markov.fit_bigrams(draft, sample.examples(markov.SAMPLE_TOKENS))

    def objective(self, draft: BlockDraft, frozen: EmbeddingAndHead, config: DraftConfig) -> BlockObjective:
        return BlockObjective(draft, frozen, config)

    def activation_bytes(
        self, spec: BlockSpec, config: DraftConfig, tokens: int, itemsize: int, device_type: str
    ) -> int:
        return cost.activation_bytes(as_in_loss(spec, config), config, tokens, itemsize, device_type)

    def export(self, draft: BlockDraft, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
        export_draft(draft, self.name, folder, dtype, target)

    def recognises(self, config: dict[str, Any]) -> bool:
        return published.method_of(config) == self.name

    def read_spec(self, folder: Path, target_layers: int) -> BlockSpec:
        return published.read_spec(folder)

    def read(self, folder: Path, target_layers: int, embedding: Tensor, head: Tensor | None = None) -> BlockDraft:
        return published.read_draft(folder, embedding, head)

    def serve_commands(self, spec: BlockSpec, target: ServedTarget, draft: str, count: int) -> list[str]:
        return launch_lines(spec, self.served_as, target, draft, count)


class DFlash(_BlockMethod):
    """A few layers fill in a block of masked slots at once."""

    name = "dflash"
    title = "DFlash"


class DFlash2(_BlockMethod):
    """DFlash, plus short convolutions along the block and a selector among each slot's top candidates."""

    name = "dflash2"
    title = "DFlash 2"
    config_keys = published.CONFIG_KEYS | set(published.DFLASH2_KEYS)

    @property
    def served_as(self) -> str:
        return DFlash.name

    def new_spec(self, target: TargetFiles, config: DraftConfig) -> BlockSpec:
        return _unpruned(as_dflash2(super().new_spec(target, config), config.block.markov_rank))

    def warm_spec(self, published: BlockSpec, config: DraftConfig) -> BlockSpec:
        return _unpruned(super().warm_spec(published, config))


def _unpruned(spec: BlockSpec) -> BlockSpec:
    require(
        spec.vocab_size == spec.target_vocab_size,
        f"draft.vocab_size={spec.vocab_size}, but the engines serve DFlash 2 only with the target's whole vocabulary. "
        "Leave draft.vocab_size out. draft.loss_vocab_size makes training cheaper instead.",
    )
    return spec


class DSpark(_BlockMethod):
    """DFlash, plus a bias from the previous draft token and a confidence for each draft token."""

    name = "dspark"
    title = "DSpark"
