"""Runs the frozen target's layers, and collects its hidden states."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import signature
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megatron_ext.data.chat.images import Images
from megatron_ext.errors import require
from megatron_ext.target import linear_attention
from megatron_ext.target.attention import packed_attention
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, decoder_of
from megatron_ext.target.files import is_hybrid, layer_count
from megatron_ext.target.fusion import Fusion, applied
from megatron_ext.target.size import size_of
from megatron_ext.target.vision import Shown, Vision

_DECODING_THREADS = 4


@dataclass(frozen=True)
class States:
    """The target's hidden states for some tokens."""

    aux_hidden_states: Tensor
    """[..., taps x hidden]: the inputs of the tapped layers, joined. A tap past the last layer is its output."""
    final: Tensor
    """[..., hidden]: the last hidden state, after the final norm."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([part.aux_hidden_states for part in parts]), torch.cat([part.final for part in parts]))

    def at(self, *index: int | slice) -> Self:
        return type(self)(self.aux_hidden_states[index], self.final[index])

    def copied_to_host(self) -> Self:
        return type(self)(self.aux_hidden_states.to("cpu", copy=True), self.final.to("cpu", copy=True))


@dataclass(frozen=True)
class Mode:
    """A way to run the target. The default is transformers' own, one conversation at a time."""

    attention: str | None = None
    """Our attention path for whole conversations, "triton" or "torch". None means the model's own attention."""
    fusions: tuple[Fusion, ...] = ()
    packed_tokens: float = 0
    """Conversations go through in one call if they have at most this many tokens in all."""
    uses_fla: bool = False
    """True if flash-linear-attention runs a hybrid's gated delta layers, in place of transformers' reference code."""


class Target:
    """A frozen transformers model, run so that only the auxiliary hidden states and the final one are kept."""

    def __init__(self, model: Any, frozen: EmbeddingAndHead, taps: Sequence[int], sharded: bool = False) -> None:
        """Each rank holds a part of a `sharded` model, so all must make the same number of calls."""
        self.model, self.decoder, self.sharded = model, decoder_of(model), sharded
        self.embedding_and_head, self.embedding, self.head = frozen, frozen.embedding, frozen.head
        self.taps, self.size, self.device = list(taps), size_of(model), frozen.embedding.device
        self.mode = Mode()
        self.vision: Vision | None = None
        """The vision tower and its processor, if the model was loaded to read images."""
        self.can_rewind = not is_hybrid(model.config)
        """True if the cache can drop its latest tokens. A recurrent state can't."""
        self.delta_rule_source = linear_attention.delta_rule_source(self.decoder)
        config = model.config.get_text_config()
        self.name = f"{model.name_or_path or 'The target'} ({config.model_type})"
        lists = (child for child in self.decoder.children() if isinstance(child, nn.ModuleList))
        stacks = [layers for layers in lists if len(layers) == layer_count(config)]
        require(stacks, f"{self.name} has no single stack of decoder layers to read hidden states from.")
        self._layers = stacks[0]
        # The logits go unused. Given a count and not an index, Gemma 4 would run its later layers on fewer tokens.
        self._no_positions = torch.zeros(0, dtype=torch.long, device=self.device)
        # transformers renamed this argument, and a model swallows the name that it doesn't know.
        self._cache_argument = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"

    def read(self, tokens: Tensor, lengths: Sequence[int], images: Sequence[Images] = ()) -> States:
        """Returns the states of packed conversations. `images` has each conversation's images, if any has some."""
        if any(images):
            return self._read_with_images(tokens.split(list(lengths)), images)
        if len(lengths) == 1 or len(tokens) <= self.mode.packed_tokens:
            return self.read_packed(tokens, lengths)
        return States.joined([self.read_packed(part, [len(part)]) for part in tokens.split(list(lengths))])

    def _read_with_images(self, rows: Sequence[Tensor], images: Sequence[Images]) -> States:
        """Reads each conversation with images in its own call. Threads decode the images while the rest is read."""
        vision, parts = self.vision, {}
        assert vision is not None, "The target was loaded without its vision tower."
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            shown = {row: pool.submit(vision.shown, [own], [len(rows[row])]) for row, own in enumerate(images) if own}
            if texts := [row for row in range(len(rows)) if row not in shown]:
                lengths = [len(rows[row]) for row in texts]
                states = self.read(torch.cat([rows[row] for row in texts]), lengths)
                each = map(States, states.aux_hidden_states.split(lengths), states.final.split(lengths))
                parts = dict(zip(texts, each, strict=True))
            for row in list(shown):
                states = self.run(rows[row][None], shown=shown.pop(row).result())
                parts[row] = states.at(0)
        return States.joined([parts[row] for row in range(len(rows))])

    def read_packed(self, tokens: Tensor, lengths: Sequence[int]) -> States:
        """Works as `read`, in one call. transformers starts a conversation wherever the position returns to 0."""
        inputs = self._packing_inputs(lengths) if len(lengths) > 1 else {}
        states = self.run(tokens[None], lengths=lengths, **inputs)
        return states.at(0)

    def _packing_inputs(self, lengths: Sequence[int]) -> dict[str, Any]:
        positions = torch.cat([torch.arange(length) for length in lengths])[None].to(self.device, non_blocking=True)
        inputs: dict[str, Any] = {"position_ids": positions}
        if "flash" in self.decoder.config._attn_implementation:  # Without these, every layer waits for the device.
            ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(self.device, non_blocking=True)
            inputs.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=max(lengths), max_length_k=max(lengths))
        return inputs

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        cache: Any = None,
        lengths: Sequence[int] | None = None,
        shown: Shown | None = None,
        **inputs: Any,
    ) -> States:
        """Runs the model on `tokens`, [batch, length]. The other inputs go to the transformers model.

        `lengths` gives the whole conversations in the joined rows. A call with only `tokens` has one in each row.

        If images are `shown`, the model runs its own attention and norms. It may let an image's tokens see one another,
        and its vision tower may share a function with its layers.
        """
        if lengths is None and cache is None and not inputs:
            lengths = [tokens.shape[1]] * len(tokens)
        if cache is not None:
            inputs[self._cache_argument] = cache
        tapped: dict[int, Tensor] = {}
        finals: list[Tensor] = []
        with ExitStack() as changes:
            for tap in self.taps:
                changes.enter_context(self._tap(tap, tapped))
            changes.enter_context(self.decoder.register_forward_hook(lambda _, __, output: finals.append(output[0])))
            mode = Mode() if shown else self.mode
            changes.enter_context(applied([*mode.fusions, *self._linear_attention(tokens, cache, lengths)]))
            if shown:
                assert self.vision is not None
                tokens, pixels = changes.enter_context(self.vision.showing(tokens, shown))
                inputs |= pixels
            if mode.attention and lengths is not None:
                changes.enter_context(packed_attention(self.decoder.config, lengths, mode.attention))
                # With no mask, transformers would wait for the device to search the positions.
                inputs.setdefault("attention_mask", torch.ones_like(tokens, dtype=torch.bool))
            self.model(tokens, logits_to_keep=self._no_positions, use_cache=cache is not None, **inputs)
        (final,) = finals
        return States(torch.cat([final[..., :0], *(tapped[tap] for tap in self.taps)], -1), final)

    def _linear_attention(self, tokens: Tensor, cache: Any, lengths: Sequence[int] | None) -> list[Fusion]:
        if self.delta_rule_source is None:
            return []
        is_packed = cache is None and len(tokens) == 1 and len(lengths or ()) > 1
        packed = lengths if is_packed else None
        return linear_attention.stand_ins(self.delta_rule_source, self.mode.uses_fla, packed, self.device)

    def _tap(self, tap: int, tapped: dict[int, Tensor]) -> RemovableHandle:
        def keep_input(_: nn.Module, args: Any, kwargs: Any) -> None:
            tapped[tap] = args[0] if args else kwargs["hidden_states"]

        def keep_output(_: nn.Module, __: Any, output: Any) -> None:
            tapped[tap] = output if isinstance(output, Tensor) else output[0]

        if tap == len(self._layers):
            return self._layers[-1].register_forward_hook(keep_output)
        return self._layers[tap].register_forward_pre_hook(keep_input, with_kwargs=True)

    def keeps_conversations_apart(self) -> bool:
        ids = torch.arange(12, device=self.device) % len(self.embedding)
        others = ids[4:8], ids[8:]
        first, second = (self.read_packed(torch.cat([other, ids[:4]]), [4, 4]).final[4:] for other in others)
        return bool((first - second).float().norm() <= 8 * torch.finfo(first.dtype).eps * first.float().norm())


def median_error(found: Tensor, expected: Tensor) -> float:
    """Returns the median token's relative error. Rounding may send a few tokens to other experts."""
    errors = (found.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-30)
    return float(errors.median())


def rounding_tolerance(target: Target) -> float:
    """Returns the largest `median_error` between two passes that rounding explains."""
    return math.sqrt(torch.finfo(target.embedding.dtype).eps)


def packing_limit(config: Any) -> float:
    """Returns the most tokens in one call at which packing still doesn't change a conversation's states."""
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales queries by their place in the call.
        return config.floor_scale - 1
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # These two choose their frequencies by the call's highest position.
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf
