"""The target as an engine meets it, and the engines' command lines, whatever the method."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from megatron_ext.errors import printable
from megatron_ext.serving.families import engines_for, gives_last_layer
from megatron_ext.target.files import TargetFiles

MERGED = "/path/to/merged"
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


@dataclass(frozen=True)
class ServedTarget:
    """What an export and its launch lines must know of the target. Each checkpoint stores it."""

    name: str
    on_hub: bool = True
    revision: str | None = None
    trust_remote_code: bool = False
    is_adapter: bool = False
    architecture: str | None = None
    """None if unknown, as are those below."""
    dtype: str | None = None
    context_length: int | None = None
    layers: int | None = None

    @classmethod
    def of(cls, files: TargetFiles) -> Self:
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
        )

    def public(self) -> Self:
        """With no path of this machine."""
        return self if self.on_hub else replace(self, name="/path/to/target")


def context_factor(rope: dict[str, Any]) -> float:
    """What SGLang multiplies a config's `max_position_embeddings` by, to get its context length."""
    counted = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    return 1 if counted else rope.get("factor") or 1


def no_line(engine: str, reason: str) -> str:
    return f"# {engine}: {printable(reason)}"


def cannot_tap(engine: str, target: ServedTarget) -> str | None:
    """Why the engine gets no line for this target. One of an unknown family gets the benefit of the doubt."""
    if target.architecture is None or engine in engines_for(target.architecture):
        return None
    return f"not known to give a draft the right hidden states of a {target.architecture}."


def lacks_last_layer(engine: str, target: ServedTarget, taps: list[int]) -> str | None:
    """Why the engine gets no line for a draft that taps the last layer's output."""
    if taps[-1] != target.layers or gives_last_layer(engine, target.architecture):
        return None
    return f"not known to give a draft the last layer's output of a {target.architecture}."


def vllm_line(target: ServedTarget, speculative_config: dict[str, Any]) -> str:
    settings = ["--speculative-config", json.dumps(speculative_config)]
    return shlex.join(["vllm", "serve", *_loading(target, "--trust-remote-code"), *settings])


def sglang_line(target: ServedTarget, options: dict[str, Any]) -> str:
    """`options` are the flags that start with `--speculative-`."""
    flags = [word for name, value in options.items() for word in (f"--speculative-{name}", str(value))]
    model = ["--model-path", *_loading(target, "--trust-remote-code")]
    return shlex.join(["python", "-m", "sglang.launch_server", *model, *flags])


def tensorrt_llm_line(target: ServedTarget, speculative_config: dict[str, Any]) -> str:
    """It takes these settings only from a YAML file."""
    settings, file = json.dumps({"speculative_config": speculative_config}, ensure_ascii=False), "trtllm-draft.yaml"
    serve = ["trtllm-serve", *_loading(target, "--trust_remote_code"), "--config", file]
    return f"printf %s {shlex.quote(settings)} > {file} && {shlex.join(serve)}"


def _loading(target: ServedTarget, trust_flag: str) -> list[str]:
    """The model, and the flags for loading it."""
    model = [target.name, "--revision", target.revision] if target.revision else [target.name]
    return [*([MERGED] if target.is_adapter else model), *([trust_flag] if target.trust_remote_code else [])]
