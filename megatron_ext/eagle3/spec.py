"""A draft's shape, and how it follows from the target's."""

from dataclasses import dataclass
from typing import ClassVar

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.drafting.spec import DecoderSpec, require_fits, shape_like, spread_taps
from megatron_ext.target.files import TargetFiles


@dataclass(frozen=True)
class Eagle3Spec(DecoderSpec):
    """The shape of an EAGLE-3 draft."""

    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    slots: ClassVar[int] = 1

    @property
    def layer_names(self) -> list[str]:
        return ["midlayer", *(f"layers.{index}" for index in range(1, self.layers))]


def paper_taps(layers: int) -> list[int] | None:
    """Returns the three taps that engines assume of a draft that names none, or None if the target is too shallow."""
    return [2, layers // 2, layers - 3] if layers >= 7 else None


def spec_for(target: TargetFiles, draft: DraftConfig) -> Eagle3Spec:
    """Returns a new draft's spec. The engines build a draft from Llama layers, whatever the target's family."""
    spec = Eagle3Spec(
        **shape_like(target, draft),
        taps=list(draft.taps or spread_taps(target.layer_count)),
        layers=draft.layers or 1,
        fc_norm=draft.fc_norm,
        norm_output=draft.norm_output,
    )
    require_fits(spec, target)
    return spec
