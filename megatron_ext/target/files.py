"""Finds a model's files, and reads what needs no weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import content_digest, read_json
from megatron_ext.target import lora
from megatron_ext.target.config import TargetConfig

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_NO_SAFETENSORS = "has no safetensors weights, and pickles can run code. Save it as safetensors."
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_LAYERS_WITHOUT_KEYS = {"linear_attention", "conv", "moe", "mlp"}
_KNOWN_LAYERS = _ATTENTION_LAYERS | _LAYERS_WITHOUT_KEYS | {"hybrid", "hybrid_sliding"}


def locate(key: str, name: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder `name`, or the hub's files of that name that match the patterns."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, HfHubHTTPError, HFValidationError) as error:
        raise UserError(
            f"{key}={name} is no folder, and the hub did not give it: {one_line(error)} "
            "Check the name, and for a gated model run `hf auth login`."
        ) from error


def layer_configs(config: Any) -> list[Any]:
    """The text model's config as each layer sees it. Gemma 4's layers, for one, have two head sizes."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * text.num_hidden_layers


def attention_layers(config: Any) -> dict[int, Any]:
    """The configs of the layers that have keys and values, by their place. A hybrid's other layers have none."""
    layers = layer_configs(config)
    kinds = getattr(config.get_text_config(), "layer_types", None) or ["full_attention"] * len(layers)
    return {place: layer for place, layer in enumerate(layers) if kinds[place] not in _LAYERS_WITHOUT_KEYS}


def is_hybrid(config: Any) -> bool:
    return not _ATTENTION_LAYERS.issuperset(getattr(config.get_text_config(), "layer_types", None) or [])


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class TargetFiles:
    """A target's folder, with its config and tokenizer. For a LoRA adapter, the folder is its base's."""

    def __init__(self, settings: TargetConfig) -> None:
        self.settings = settings
        self.name = str(settings.name)
        self._patterns = [*_SMALL_FILES, *(["*.py"] if settings.trust_remote_code else [])]
        self._source = "target.name", self.name, settings.revision
        self.folder = self._tokenizer_folder = named = locate(*self._source, self._patterns)
        self.adapter: dict[str, Any] | None = None
        """The config of the LoRA adapter, if the target is one."""
        if (named / lora.CONFIG).is_file() and not any(named.glob("model*.safetensors*")):
            self.adapter = adapter = read_json(named / lora.CONFIG)
            self._source = f"{self.name}'s base model", lora.base_of(self.name, adapter), adapter.get("revision")
            self.folder = locate(*self._source, self._patterns)
            self._tokenizer_folder = named if (named / "tokenizer.json").is_file() else self.folder
        self.base_name = self._source[1]
        require(
            (self.folder / "config.json").is_file(), f"{self.base_name} has no config.json. Name a transformers model."
        )
        with self.loading("config"):
            self.model_config = AutoConfig.from_pretrained(self.folder, trust_remote_code=settings.trust_remote_code)
        self.config = self.model_config.get_text_config()
        """The text model's. Where layers differ, it has the first layer's values."""
        if self.config.is_heterogeneous:
            self.config = layer_configs(self.config)[0]
        self._require_trainable()

    @cached_property
    def tokenizer(self) -> Any:
        with self.loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self._tokenizer_folder, trust_remote_code=self.settings.trust_remote_code
            )
        require(
            hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.get_added_vocab()),
            f"{self.name} has no tokenizer.json, which loss masks need. Save the model's tokenizer in its folder.",
        )
        return tokenizer

    @cached_property
    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        folder = locate(*self._source, [*self._patterns, "model*.safetensors"])
        paths = sorted(folder.glob("model*.safetensors"))
        require(paths, f"{self.base_name} {_NO_SAFETENSORS}")
        return [*paths, self.adapter_file] if self.adapter else paths

    @cached_property
    def adapter_file(self) -> Path:
        path = locate("target.name", self.name, self.settings.revision, [lora.CONFIG, lora.WEIGHTS]) / lora.WEIGHTS
        require(path.is_file(), f"{self.name} {_NO_SAFETENSORS}")
        return path

    @property
    def head_dim(self) -> int:
        return head_dim_of(self.config)

    @property
    def auto_class(self) -> Any:
        """A multimodal model that transformers has no text-only class for is loaded whole, and only given text."""
        kind = type(self.model_config)
        whole = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForImageTextToText if whole else AutoModelForCausalLM

    def fingerprint(self, memo: Path) -> str:
        configs = [self.folder / "config.json", *([self.adapter_file.with_name(lora.CONFIG)] if self.adapter else [])]
        return content_digest([*configs, *self.weight_files], memo)

    def dtype(self, device_type: str) -> torch.dtype:
        if self.settings.dtype == "auto":  # CPUs multiply bf16 hundreds of times slower than fp32.
            return torch.bfloat16 if device_type == "cuda" else torch.float32
        return getattr(torch, self.settings.dtype)

    def stop_ids(self) -> set[int]:
        """The tokens at which a server ends an answer."""
        path = self.folder / "generation_config.json"
        listed = (read_json(path) if path.exists() else self.config.to_dict()).get("eos_token_id")
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return {token for token in ids if token is not None}

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
            hint = " To run its own code, set target.trust_remote_code=true." if "remote_code" in str(error) else ""
            if what == "weights" and getattr(self.model_config, "quantization_config", None):
                hint = " It is quantised: set engine.python, so that vLLM runs it, or name the unquantised model."
            raise UserError(f"The {what} of {self.name} can't be loaded: {one_line(error)}{hint}") from error

    def _require_trainable(self) -> None:
        config, what = self.config, f"{self.name} ({self.model_config.model_type})"
        causal = type(self.model_config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(self.model_config, "auto_map")
        causal = causal or self.auto_class is AutoModelForImageTextToText
        masked = type(self.model_config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        encoder = masked or self.model_config.is_encoder_decoder
        require(causal and not encoder, f"{what} is not a causal language model, so it can't be a target.")
        require(
            hasattr(config, "num_attention_heads") and attention_layers(config),
            f"{what} has no attention layers, whose shape the draft would take. Choose a target that has some.",
        )
        other = ", ".join(sorted(set(getattr(config, "layer_types", None) or []) - _KNOWN_LAYERS))
        require(not other, f"{what} has {other} layers, which can't be decoded in batches here. Choose another target.")
