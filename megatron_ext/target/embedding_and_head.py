"""The target's embedding and head, which are all that training from cached features needs of it."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from megatron_ext.errors import require
from megatron_ext.monitoring.progress import progress
from megatron_ext.target.files import TargetFiles


def logits_per_chunk(device_type: str) -> int:
    """Returns how many logits to compute at once. A GPU needs thousands of rows to amortise reading the head."""
    return 1 << (24 if device_type == "cpu" else 28)


@dataclass(frozen=True)
class Head:
    """The target's output layer: from its final state, after the last norm, to its logits."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def logits(self, final: Tensor) -> Tensor:
        """Maps final states of [..., hidden] to fp32 logits of [..., vocabulary]."""
        logits = nn.functional.linear(final.to(self.weight.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.soft_cap is None else torch.tanh(logits / self.soft_cap) * self.soft_cap

    def top_tokens(self, final: Tensor) -> Tensor:
        """Returns the most likely token for each of [tokens, hidden]. Only one chunk of logits exists at a time."""
        chunks = final.to(self.weight.dtype).split(max(1, logits_per_chunk(final.device.type) // len(self.weight)))
        if self.scale != 1 or self.soft_cap is not None:
            return torch.cat([self.logits(chunk).max(-1).indices for chunk in chunks])
        # Widening to fp32 changes no order.
        return torch.cat([nn.functional.linear(chunk, self.weight, self.bias).max(-1).indices for chunk in chunks])

    def restricted(self, ids: Tensor) -> "Head":
        return Head(self.weight[ids], None if self.bias is None else self.bias[ids], self.scale, self.soft_cap)


@dataclass(frozen=True)
class EmbeddingAndHead:
    """The target's two vocabulary-sized matrices and its last norm, frozen."""

    embedding: Tensor
    """The [vocabulary, hidden] table, without a scale such as Gemma's, since the engines give a draft none."""
    head: Head
    final_norm: Callable[[Tensor], Tensor] | None = None
    """The norm from the last layer's output to the final state, or None if no single module does that."""


def load_model(files: TargetFiles, config: Any, dtype: torch.dtype, auto_class: Any = None, **placement: Any) -> Any:
    _ = files.weight_files
    # transformers' sdpa path leaves out a soft cap on attention scores.
    capped = getattr(files.config, "attn_logit_softcapping", None)
    verbosity = transformers_logging.get_verbosity()
    # transformers would list each layer that `load_embedding_and_head` leaves out.
    transformers_logging.set_verbosity_error()
    try:
        with files.loading("weights"):
            model, report = (auto_class or files.auto_class).from_pretrained(
                files.folder,
                config=config,
                dtype=dtype,
                attn_implementation=files.settings.attention or ("eager" if capped else None),
                trust_remote_code=files.settings.trust_remote_code,
                use_safetensors=True,
                use_kernels=False,  # On CUDA it would fetch them from the hub.
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                **placement,
            )
    finally:
        transformers_logging.set_verbosity(verbosity)
    _require_exact_fit(model, report, files.name)
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16 != dtype:  # transformers 5.17 unpacks MXFP4 to bf16, whatever was asked.
            weight.data = weight.data.to(dtype)
    return model.eval().requires_grad_(False)


def _require_exact_fit(model: Any, report: dict[str, Any], name: str) -> None:
    # Tensors outside the model's own modules, such as a vision tower or a value head, can't change its states.
    own = {place for place, module in model.named_modules() if next(module.parameters(False), None) is not None}
    own |= {f"{place}.{index}" for place, stack in model.named_modules() for index in _indices(stack)}
    prefixes = tuple(f"{place}." for place in own)
    unused = sorted(key for key in report["unexpected_keys"] if key.startswith(prefixes))
    require(
        not unused,
        f"{name} has {len(unused)} tensors that {type(model).__name__} would ignore, such as {unused[:3]}, so its "
        "states would be wrong. If it is quantised, set engine.python, or name the unquantised model.",
    )
    # Without layers, Gemma 4's tables for each layer have no width, which is no fault of the files.
    misshapen = {key for key, _, wanted in report["mismatched_keys"] if 0 not in wanted}
    bad = sorted({*report["missing_keys"], *misshapen})
    require(not bad, f"{name} lacks {len(bad)} weights of its config's shape, such as {bad[:3]}. Fetch it again.")


def _indices(module: nn.Module) -> range:
    return range(len(module) if isinstance(module, nn.ModuleList) else 0)


def decoder_of(model: Any) -> Any:
    """Returns the model without its head."""
    decoder = model.get_decoder()
    # Llama 4 returns the whole model as its decoder.
    return decoder if decoder.get_output_embeddings() is None else decoder.model


def head_of(model: Any) -> Head:
    config, output = model.config.get_text_config(), model.get_output_embeddings()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return Head(output.weight, output.bias, scale, getattr(config, "final_logit_softcapping", None))


@torch.no_grad()
@progress("loading the target's embedding and head")
def load_embedding_and_head(files: TargetFiles, device: torch.device) -> EmbeddingAndHead:
    """Loads the model with no layers, and checks that `Head` gives the logits that the model itself does."""
    config = copy.deepcopy(files.model_config)
    text = config.get_text_config()
    text.num_hidden_layers = 0
    if text.model_type == "longcat_flash":
        text.num_layers = 0
    if text.num_hidden_layers:  # Nemotron-H counts its layers by this list.
        text.layer_types = []
    for part in (config, text):  # Quantisers leave these matrices alone, or else `load_model` notices.
        vars(part).pop("quantization_config", None)
    model = load_model(files, config, files.dtype(device.type), device_map=device)
    embedding, head = model.get_input_embeddings().weight, head_of(model)
    what = f"{files.name} ({config.model_type})"
    require(
        embedding.shape[1] == head.weight.shape[1] == text.hidden_size,
        f"{what} has an embedding or head that is not as wide as its layers, and EAGLE-3 needs one width.",
    )
    tokens = torch.arange(8, device=device)[None] % len(embedding)
    expected = model(tokens, use_cache=False).logits.float()
    final, final_norm = _final_state_and_norm(decoder_of(model), tokens)
    require(
        (head.logits(final) - expected).norm() <= 0.02 * expected.norm(),
        f"{what} does more than scale and cap its logits after the head, so its labels can't be rebuilt here.",
    )
    return EmbeddingAndHead(embedding, head, final_norm)


def _final_state_and_norm(decoder: nn.Module, tokens: Tensor) -> tuple[Tensor, nn.Module | None]:
    """Returns the final state and the final norm. Families name that norm differently, so its output identifies it."""
    outputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for norm in (module for module in decoder.modules() if "Norm" in type(module).__name__):
            hooks.enter_context(norm.register_forward_hook(lambda module, _, output: outputs.update({module: output})))
        final = decoder(tokens, use_cache=False).last_hidden_state
    return final, next((norm for norm, output in outputs.items() if torch.equal(output, final)), None)
