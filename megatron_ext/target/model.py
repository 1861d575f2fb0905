"""The frozen target's layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers.distributed import DistributedConfig

from megatron_ext.errors import require
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, decoder_of, load_model
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.size import measure


@dataclass(frozen=True)
class States:
    taps: Tensor
    """[..., taps x hidden]: the inputs of the tapped layers, joined."""
    final: Tensor
    """[..., hidden]: after the last norm."""


class Target:
    """Runs the model, and keeps only the tapped states and the final one."""

    def __init__(self, files: TargetFiles, frozen: EmbeddingAndHead, taps: Sequence[int], shards: int = 1) -> None:
        """With several `shards`, each rank loads its part alone, and all must then make the same number of calls."""
        self.embedding, self.head = frozen.embedding, frozen.head
        self.taps, self.size = list(taps), measure(files)
        self.device = device = frozen.embedding.device
        self.sharded = shards > 1
        placement = {"distributed_config": DistributedConfig(fsdp_size=shards)} if self.sharded else {}
        self.model = load_model(
            files, files.model_config, frozen.embedding.dtype, **placement or {"device_map": device}
        )
        if not self.sharded:  # One copy of the two biggest matrices is enough.
            self.model.get_input_embeddings().weight = frozen.embedding
            self.model.get_output_embeddings().weight = frozen.head.weight
        self._decoder = decoder_of(self.model)
        stacks = [
            child
            for child in self._decoder.children()
            if isinstance(child, nn.ModuleList) and len(child) == files.config.num_hidden_layers
        ]
        require(stacks, f"{files.name} ({files.config.model_type}) has no one stack of layers to tap.")
        self._layers = stacks[0]
        # Only flash attention packs without a length-squared mask. A sharded target packs to keep the ranks in step.
        self.packs = self.sharded or "flash" in str(files.settings.attention)
        require(
            not self.packs or self.keeps_conversations_apart(),
            f"{files.name} ({files.config.model_type}) lets packed conversations see each other. "
            "Set target.shard=false and target.attention=null.",
        )

    @torch.no_grad()
    def run(self, tokens: Tensor, cache: Any = None, **inputs: Any) -> States:
        """`tokens` is [batch, length]. The other inputs go to the transformers model."""
        if cache is not None:  # transformers renamed it, and a model swallows the name that it doesn't know.
            inputs["cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"] = cache
        seen: dict[int | None, Tensor] = {}
        with ExitStack() as hooks:
            for tap in self.taps:

                def keep_input(_: nn.Module, args: Any, kwargs: Any, tap: int = tap) -> None:
                    seen[tap] = args[0] if args else kwargs["hidden_states"]

                hooks.enter_context(self._layers[tap].register_forward_pre_hook(keep_input, with_kwargs=True))
            hooks.enter_context(self._decoder.register_forward_hook(lambda _, __, out: seen.update({None: out[0]})))
            self.model(tokens, logits_to_keep=1, use_cache=cache is not None, **inputs)
        final = seen[None]
        return States(torch.cat([final[..., :0], *(seen[tap] for tap in self.taps)], -1), final)

    def read(self, tokens: Tensor, lengths: Sequence[int]) -> States:
        """States for conversations laid end to end: [tokens] -> [tokens, ...]."""
        if self.packs:
            return self.read_packed(tokens, lengths)
        parts = [self.run(part[None]) for part in tokens.split(list(lengths))]
        return States(torch.cat([part.taps[0] for part in parts]), torch.cat([part.final[0] for part in parts]))

    def read_packed(self, tokens: Tensor, lengths: Sequence[int]) -> States:
        """As `read`, in one call. transformers starts a conversation wherever the position falls back to 0."""
        positions = torch.cat([torch.arange(length, device=self.device) for length in lengths])
        states = self.run(tokens[None], position_ids=positions[None])
        return States(states.taps[0], states.final[0])

    def keeps_conversations_apart(self) -> bool:
        ids = torch.arange(12, device=self.device)
        first, second = (self.read_packed(torch.cat([other, ids[:4]]), [4, 4]).final[4:] for other in ids[4:].split(4))
        return bool((first - second).float().norm() <= 8 * torch.finfo(first.dtype).eps * first.float().norm())
