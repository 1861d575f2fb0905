"""The facts about the target that matter to a serving engine."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from megatron_ext.target.files import TargetFiles, has_only_full_attention

ONE_CACHE_GROUP = "--disable-hybrid-kv-cache-manager"
"""This flag makes vLLM keep every layer's keys for all tokens, in one group. It changes no result."""
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


@dataclass(frozen=True)
class ServedTarget:
    """The facts that an export and its launch lines need about the target. Each checkpoint stores them."""

    name: str
    on_hub: bool = True
    revision: str | None = None
    trust_remote_code: bool = False
    is_adapter: bool = False
    architecture: str | None = None
    """This field and those below are None if unknown."""
    dtype: str | None = None
    context_length: int | None = None
    layers: int | None = None
    processor_args: dict[str, Any] = field(default_factory=dict)
    """The value of `data.processor_args`, which decides an image's tokens."""
    has_only_full_attention: bool | None = None

    @classmethod
    def of(cls, files: TargetFiles, processor_args: dict[str, Any] | None = None) -> Self:
        whole, text, local = files.model_config, files.config, Path(files.name).expanduser().is_dir()
        positions = next(filter(None, (getattr(text, key, None) for key in _LENGTH_KEYS)), 2048)
        return cls(
            name=str(Path(files.name).expanduser().absolute()) if local else files.name,
            on_hub=not local,
            revision=None if local else files.settings.revision,
            trust_remote_code=files.settings.trust_remote_code,
            is_adapter=files.adapter is not None,
            architecture=(whole.architectures or [None])[0],
            dtype=str(text.dtype or whole.dtype or "float32").removeprefix("torch."),
            context_length=int(positions * context_factor(getattr(text, "rope_parameters", None) or {})),
            layers=files.layer_count,
            processor_args=processor_args or {},
            has_only_full_attention=has_only_full_attention(whole),
        )

    def public(self) -> Self:
        """Returns a copy that holds no local path."""
        return self if self.on_hub else replace(self, name="/path/to/target")


def context_factor(rope: dict[str, Any]) -> float:
    """Returns the factor by which SGLang multiplies `max_position_embeddings` to get its context length."""
    counted = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    return 1 if counted else rope.get("factor") or 1
