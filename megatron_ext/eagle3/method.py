"""The `Method` through which the stages use EAGLE-3."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.fitting import Transitions, sample_tokens
from megatron_ext.drafting.protocols import Method
from megatron_ext.drafting.spec import as_in_loss
from megatron_ext.eagle3 import cost, published
from megatron_ext.eagle3.export import export_draft
from megatron_ext.eagle3.launch_lines import launch_lines
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.eagle3.objective import Eagle3Objective
from megatron_ext.eagle3.spec import Eagle3Spec, paper_taps, spec_for
from megatron_ext.eagle3.start import fit_start
from megatron_ext.features.source import Sample
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.served import ServedTarget


class Eagle3(Method[Eagle3Spec, Eagle3Draft]):
    """The method of Li et al. (arXiv 2503.01840), with EAGLE-3.1's two flags."""

    name = "eagle3"
    title = "EAGLE-3"
    draft_type = Eagle3Draft
    spec_type = Eagle3Spec
    config_keys = published.CONFIG_KEYS

    def new_spec(self, target: TargetFiles, config: DraftConfig) -> Eagle3Spec:
        return spec_for(target, config)

    def conventional_taps(self, target_layers: int) -> list[int] | None:
        return paper_taps(target_layers)

    def initialise(self, draft: Eagle3Draft, frozen: EmbeddingAndHead, sample: Sample, config: DraftConfig) -> None:
        if config.attention_init == "copying":
            transitions = Transitions.of(sample.batches(sample_tokens(draft.spec.hidden_size)))
            fit_start(draft.to(frozen.embedding.device), frozen.embedding, transitions)

    def objective(self, draft: Eagle3Draft, frozen: EmbeddingAndHead, config: DraftConfig) -> Eagle3Objective:
        return Eagle3Objective(draft, frozen, config)

    def activation_bytes(
        self, spec: Eagle3Spec, config: DraftConfig, tokens: int, itemsize: int, device_type: str
    ) -> int:
        return cost.activation_bytes(as_in_loss(spec, config), config, tokens, itemsize, device_type)

    def export(self, draft: Eagle3Draft, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
        export_draft(draft, folder, dtype, target)

    def recognises(self, config: dict[str, Any]) -> bool:
        return published.is_eagle3(config)

    def read_spec(self, folder: Path, target_layers: int) -> Eagle3Spec:
        return published.read_spec(folder, target_layers)

    def read(self, folder: Path, target_layers: int, embedding: Tensor, head: Tensor | None = None) -> Eagle3Draft:
        return published.read_draft(folder, target_layers, embedding, head)

    def serve_commands(self, spec: Eagle3Spec, target: ServedTarget, draft: str, count: int) -> list[str]:
        return launch_lines(spec, target, draft, count)
