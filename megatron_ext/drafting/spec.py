"""What every draft's shape says, and how it must fit the target."""

from dataclasses import Field
from typing import Any, ClassVar, Protocol

from megatron_ext.errors import require
from megatron_ext.kernels.trial import Sizes
from megatron_ext.target.files import TargetFiles


class Spec(Sizes, Protocol):
    """A draft's shape: a dataclass of JSON values, with at least these fields and the `Sizes`.

    Each checkpoint stores it.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def taps(self) -> list[int]:
        """The layers of the auxiliary hidden states, as rising indices into transformers' `hidden_states`."""

    @property
    def target_vocab_size(self) -> int: ...


def require_fits(spec: Spec, target: TargetFiles) -> None:
    config = target.config
    require(
        spec.taps[-1] < config.num_hidden_layers,
        f"The taps {spec.taps} reach past the {config.num_hidden_layers} layers of {target.name}. "
        "Set draft.taps below that, or name the target that the draft was trained for.",
    )
    require(
        (spec.hidden_size, spec.target_vocab_size) == (config.hidden_size, config.vocab_size),
        f"The draft is for hidden size {spec.hidden_size} and vocabulary {spec.target_vocab_size}, but "
        f"{target.name} has {config.hidden_size} and {config.vocab_size}. Name the target it was trained for.",
    )
