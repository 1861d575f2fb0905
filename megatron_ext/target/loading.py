"""Builds a `Target`, from its files or with random weights."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.distributed import DistributedConfig

from megatron_ext.data.chat.images import ImageFormat
from megatron_ext.errors import require
from megatron_ext.monitoring.progress import progress
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, head_of, load_model
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.lora_merging import merge_adapter
from megatron_ext.target.model import Target
from megatron_ext.target.modes import choose_mode, mode_on_trust
from megatron_ext.target.unasked import nothing_unasked
from megatron_ext.target.vision import Vision


@progress("loading the target's layers")
def load_target(
    files: TargetFiles,
    frozen: EmbeddingAndHead,
    taps: Sequence[int],
    shards: int = 1,
    kernels: str = "torch",
    images: ImageFormat | None = None,
) -> Target:
    """Loads the target. With several `shards`, each rank loads only its part. `kernels` is as in `choose_mode`.

    With `images`, the model gets its vision tower, which some families' text class leaves out.
    """
    embedding, sharded = frozen.embedding, shards > 1
    placement = {"distributed_config": DistributedConfig(fsdp_size=shards)} if sharded else {}
    require(
        not (images and sharded),
        "A sharded target can't read images, as its ranks would run the vision tower unequally often. Set "
        "target.shard=false, or engine.python with engine.tensor_parallel.",
    )
    kind = AutoModelForImageTextToText if images and not hasattr(files.model_config, "auto_map") else None
    model = load_model(
        files, files.model_config, embedding.dtype, kind, **placement or {"device_map": embedding.device}
    )
    if files.adapter:
        with files.loading("adapter"):
            merge_adapter(model, files)
    if not sharded:  # One copy of the two biggest matrices is enough.
        model.get_input_embeddings().weight = embedding
        model.get_output_embeddings().weight = frozen.head.weight
    target = Target(model, frozen, taps, sharded)
    target.vision = Vision(model, images) if images else None
    with nothing_unasked(files.settings.attention):  # A quantiser may fetch its kernels in the first pass.
        choose_mode(target, kernels, own_attention=files.settings.attention is not None)
    return target


def random_target(config: Any, device: torch.device, dtype: torch.dtype, taps: Sequence[int], kernels: str) -> Target:
    """Builds a target with random weights, for measuring. On the meta device it is assumed to be Llama-like."""
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    target = Target(model, EmbeddingAndHead(model.get_input_embeddings().weight, head_of(model)), taps)
    if device.type == "meta":
        target.mode = mode_on_trust(target, kernels)
    else:
        choose_mode(target, kernels)
    return target
