"""The target's pass over a batch of prompts, padded on the left."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.data.chat.images import Images
from megatron_ext.target.model import States, Target


def pad_left(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def prefill_padded(
    target: Target, prompts: Sequence[Sequence[int]], images: Sequence[Images], cache: Any
) -> tuple[States, list[int]]:
    """Returns the states, [prompts, longest, ...], and each prompt's next position minus its length.

    That offset is 0 unless the prompt has images under M-RoPE, where an image takes fewer positions than tokens.
    """
    lengths, no_offsets = [len(prompt) for prompt in prompts], [0] * len(prompts)
    tokens = pad_left([torch.tensor(prompt) for prompt in prompts]).to(target.device)
    positions = (torch.arange(-max(lengths), 0) + torch.tensor(lengths)[:, None]).to(target.device)
    real, positions = positions >= 0, positions.clamp(min=0)
    if not any(images):
        # A row's padding is treated as a separate conversation, so that our attention needs no mask.
        runs = [run for length in lengths for run in (max(lengths) - length, length) if run]
        return target.run(tokens, cache, runs, position_ids=positions, attention_mask=real), no_offsets
    vision = target.vision
    assert vision is not None, "The target was loaded without its vision tower."
    given = None if vision.numbers_positions else positions
    states = target.run(tokens, cache, shown=vision.shown(images, lengths), position_ids=given, attention_mask=real)
    return states, vision.position_offsets().tolist() if vision.numbers_positions else no_offsets
