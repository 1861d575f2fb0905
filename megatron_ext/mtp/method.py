"""The `Method` through which the stages use a model's own MTP head."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.protocols import Method
from megatron_ext.errors import require
from megatron_ext.mtp import cost, published
from megatron_ext.mtp.export import export_draft
from megatron_ext.mtp.launch_lines import launch_lines
from megatron_ext.mtp.model import MtpDraft
from megatron_ext.mtp.objective import MtpObjective
from megatron_ext.mtp.spec import MtpSpec
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.hub import Source
from megatron_ext.target.served import ServedTarget


class Mtp(Method[MtpSpec, MtpDraft]):
    """The multi-token prediction head of DeepSeek-V3 (arXiv 2412.19437) and similar models, tuned for a chain."""

    name = "mtp"
    title = "MTP"
    draft_type = MtpDraft
    spec_type = MtpSpec
    lacks = ("taps", "layers", "window", "intermediate_size", "fc_norm", "norm_output", "head_init", "attention_init")
    config_keys = None

    def is_in(self, target: TargetFiles) -> bool:
        return published.has_head(target)

    def new_spec(self, target: TargetFiles, config: DraftConfig) -> MtpSpec:
        return published.read_spec(target.folder, target.name, target.layer_count)

    def warm_spec(self, published: MtpSpec, config: DraftConfig) -> MtpSpec:
        require(
            config.freeze_head, "An MTP head uses the target's frozen output layer. Remove draft.freeze_head=false."
        )
        return published

    def spec_beside(self, spec: MtpSpec, target: TargetFiles) -> MtpSpec:
        return published.spec_beside(spec, target)

    def draft_beside(self, draft: MtpDraft, spec: MtpSpec, target: TargetFiles) -> MtpDraft:
        return published.draft_beside(draft, spec, target)

    def objective(self, draft: MtpDraft, frozen: EmbeddingAndHead, config: DraftConfig) -> MtpObjective:
        return MtpObjective(draft, frozen, config)

    def activation_bytes(self, spec: MtpSpec, config: DraftConfig, tokens: int, itemsize: int, device_type: str) -> int:
        return cost.activation_bytes(spec, config, tokens, itemsize, device_type)

    def export(self, draft: MtpDraft, folder: Path, dtype: torch.dtype, target: ServedTarget) -> None:
        export_draft(draft, folder, dtype)

    def recognises(self, config: dict[str, Any]) -> bool:
        return published.is_mtp(config)

    def fetch(self, source: Source, cache: Path, target_layers: int) -> Path:
        return published.head_folder(source, cache, target_layers)

    def read_spec(self, folder: Path, target_layers: int) -> MtpSpec:
        return published.read_spec(folder, str(folder), target_layers)

    def read(self, folder: Path, target_layers: int, embedding: Tensor, head: Tensor | None = None) -> MtpDraft:
        return published.read_draft(folder)

    def serve_commands(self, spec: MtpSpec, target: ServedTarget, draft: str, count: int) -> list[str]:
        return launch_lines(spec, target, draft, count)
