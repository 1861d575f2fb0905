"""Finds a model's files, and reads what needs no weights."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from megatron_ext.errors import UserError, one_line, require
from megatron_ext.files import content_digest, read_json
from megatron_ext.monitoring.progress import progress
from megatron_ext.target import lora
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.hub import USUAL_WEIGHTS, Source, locate, weights_in
from megatron_ext.target.unasked import hide_gpu_libraries, make_plain, nothing_unasked

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_NO_SAFETENSORS = "has no safetensors weights, and pickles can run code. Save it as safetensors."
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_LAYERS_WITHOUT_KEYS = {"linear_attention", "conv", "moe", "mlp"}
_INDEXED_LAYERS = {"indexed_attention", "deepseek_sparse_attention"}
_KNOWN_LAYERS = _ATTENTION_LAYERS | _LAYERS_WITHOUT_KEYS | _INDEXED_LAYERS | {"hybrid", "hybrid_sliding"}
_SIGNS_OF_A_KIND = {
    "sliding_window": "sliding_attention",
    "attention_chunk_size": "chunked_attention",
    "index_topk": "indexed_attention",
    **dict.fromkeys(["linear_attn_config", "hybrid_override_pattern", "mamba_d_state"], "linear_attention"),
}


def layer_count(config: Any) -> int:
    """Returns the number of decoder layers. LongCat's `num_hidden_layers` counts the two attentions in each."""
    text = config.get_text_config()
    return text.num_layers if text.model_type == "longcat_flash" else text.num_hidden_layers


def layer_configs(config: Any) -> list[Any]:
    """Returns each layer's view of the text config. Gemma 4's layers, for example, have two head sizes."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * text.num_hidden_layers


def attention_layers(config: Any) -> dict[int, Any]:
    """Returns the config of each layer that has keys and values, by index. A hybrid's other layers have none."""
    layers = layer_configs(config)
    kinds = getattr(config.get_text_config(), "layer_types", None) or ["full_attention"] * len(layers)
    return {place: layer for place, layer in enumerate(layers) if kinds[place] not in _LAYERS_WITHOUT_KEYS}


def is_hybrid(config: Any) -> bool:
    return not _ATTENTION_LAYERS.issuperset(getattr(config.get_text_config(), "layer_types", None) or [])


def has_only_full_attention(config: Any) -> bool:
    return _layer_kinds(config) == {"full_attention"}


def has_windows_and_no_recurrence(config: Any) -> bool:
    kinds = _layer_kinds(config)
    return "sliding_attention" in kinds and kinds <= _ATTENTION_LAYERS


def _layer_kinds(config: Any) -> set[str]:
    """Returns the model's layer types. Older configs, and those with remote code, list no `layer_types`."""
    text = config.get_text_config()
    if listed := getattr(text, "layer_types", None):
        return set(listed)
    return {kind for key, kind in _SIGNS_OF_A_KIND.items() if getattr(text, key, None)} or {"full_attention"}


def is_indexed(config: Any) -> bool:
    """Returns whether a query sees only the keys that an indexer picks, as in GLM-5."""
    return not _INDEXED_LAYERS.isdisjoint(getattr(config.get_text_config(), "layer_types", None) or [])


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class TargetFiles:
    """A target's folder, with its config and tokenizer. For a LoRA adapter, the folder is its base's."""

    def __init__(self, settings: TargetConfig) -> None:
        hide_gpu_libraries()
        self.settings = settings
        self.name = str(settings.name)
        self._patterns = [*_SMALL_FILES, *(["*.py"] if settings.trust_remote_code else [])]
        self.source = Source("target.name", self.name, settings.revision, newest=False)
        """The folder or repository that has the weights."""
        self.folder = self._tokenizer_folder = named = self.source.locate(self._patterns)
        self.adapter: dict[str, Any] | None = None
        """The config of the LoRA adapter, if the target is one."""
        if (named / lora.CONFIG).is_file() and not any(named.glob("model*.safetensors*")):
            self.adapter = adapter = read_json(named / lora.CONFIG)
            base = lora.base_of(self.name, adapter)
            self.source = Source(f"{self.name}'s base model", base, adapter.get("revision"), newest=False)
            self.folder = self.source.locate(self._patterns)
            self._tokenizer_folder = named if (named / "tokenizer.json").is_file() else self.folder
        self.base_name = self.source.name
        require(
            (self.folder / "config.json").is_file(), f"{self.base_name} has no config.json. Name a transformers model."
        )
        with self.loading("config"):
            self.model_config = AutoConfig.from_pretrained(self.folder, trust_remote_code=settings.trust_remote_code)
        make_plain(self.model_config)
        self.config = self.model_config.get_text_config()
        """The text model's config. Where layers differ, it has the first layer's values."""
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
            len(tokenizer) > len(tokenizer.get_added_vocab()),
            f"{self.name} has no tokenizer.json, or other vocabulary. Save the model's tokenizer in its folder.",
        )
        return tokenizer

    @cached_property
    def weight_files(self) -> list[Path]:
        """The paths of the weights, which are downloaded if need be."""
        folder = self.source.with_weights(self._patterns)
        require(folder == self.folder, f"{self.base_name} changed on the hub after its config was read. Run again.")
        paths = weights_in(folder)
        require(paths, f"{self.base_name} {_NO_SAFETENSORS}")
        missing = [path.name for path in paths if not path.is_file()]
        require(not missing, f"{self.base_name} lacks {', '.join(missing[:3])}, which its index names. Fetch it again.")
        return [*paths, self.adapter_file] if self.adapter else paths

    @cached_property
    def adapter_file(self) -> Path:
        names = [lora.CONFIG, lora.WEIGHTS]
        path = locate("target.name", self.name, self.settings.revision, names, newest=False) / lora.WEIGHTS
        require(path.is_file(), f"{self.name} {_NO_SAFETENSORS}")
        return path

    @property
    def head_dim(self) -> int:
        return head_dim_of(self.config)

    @property
    def layer_count(self) -> int:
        return layer_count(self.model_config)

    @property
    def context_length(self) -> int:
        """The most tokens in a conversation, as vLLM counts them, or `sys.maxsize` if the config gives no limit."""
        positions = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        stretch = rope["factor"] if rope.get("rope_type") in ("linear", "dynamic") else 1
        return int(positions * stretch) if positions else sys.maxsize

    @property
    def auto_class(self) -> Any:
        """The class that loads the model. A multimodal model with no text-only class is loaded whole."""
        kind = type(self.model_config)
        whole = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForImageTextToText if whole else AutoModelForCausalLM

    def fingerprint(self, memo: Path) -> str:
        configs = [self.folder / "config.json", *([self.adapter_file.with_name(lora.CONFIG)] if self.adapter else [])]
        weights = self.weight_files
        # Stored runs fingerprinted such a model by these files alone.
        if any(path.match(USUAL_WEIGHTS) for path in weights):
            weights = [path for path in weights if path.match(USUAL_WEIGHTS) or path.name == lora.WEIGHTS]
        with progress("hashing the target's file", len(configs) + len(weights)) as bar:
            return content_digest([*configs, *weights], memo, bar.advance)

    def dtype(self, device_type: str) -> torch.dtype:
        if self.settings.dtype == "auto":  # CPUs multiply bf16 hundreds of times slower than fp32.
            return torch.bfloat16 if device_type == "cuda" else torch.float32
        return getattr(torch, self.settings.dtype)

    def dtype_name(self, device_type: str) -> str:
        return str(self.dtype(device_type)).removeprefix("torch.")

    def stop_ids(self) -> set[int]:
        """Returns the tokens at which a server ends an answer."""
        path = self.folder / "generation_config.json"
        listed = (read_json(path) if path.exists() else self.config.to_dict()).get("eos_token_id")
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return {token for token in ids if token is not None}

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        try:
            with nothing_unasked(self.settings.attention):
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
