"""The draft's decoding, one token a pass, as the engines run it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.target.decoding import KVCache

if TYPE_CHECKING:
    from megatron_ext.eagle3.model import Eagle3Draft

_TOKENS_AT_ONCE = 2048
"""Of a prompt, whose mask would otherwise grow with the square of its length. No chain is longer."""


class Eagle3Decoder:
    """The `DraftDecoder` of EAGLE-3. Slot t of its cache holds the feature of token t, and token t + 1."""

    def __init__(self, draft: "Eagle3Draft", embedding: Tensor, rows: int) -> None:
        self._draft, self._embedding, self._dtype = draft, embedding, draft.fc.weight.dtype
        self._slots = KVCache(rows, embedding.device)

    def read(self, tokens: Tensor, aux_hidden_states: Tensor, added: Tensor | None = None) -> None:
        width = tokens.shape[1]
        for stop in reversed(range(width, 0, -_TOKENS_AT_ONCE)):
            part = slice(max(stop - _TOKENS_AT_ONCE, 0), stop)
            real = None if added is None else (added - (width - stop)).clamp(0, stop - part.start)
            features = self._draft.fc(self._draft.fc_inputs(aux_hidden_states[:, part].to(self._dtype)))
            self._outputs, self._features = self._feed(tokens[:, part], features, real)

    def keep(self, rows: Tensor, dropped: Tensor) -> None:
        self._slots.keep(rows, dropped)
        newest = rows[:, None], -1 - dropped[:, None]
        self._outputs, self._features = self._outputs[newest], self._features[newest]

    def guess(self, count: int) -> Tensor:
        output, feature = self._outputs, self._features
        guesses: list[Tensor] = []
        for _ in range(count):
            if guesses:
                output, feature = self._feed(guesses[-1], feature)
            guesses.append(self._draft.vocabulary[self._draft.lm_head(output).max(-1).indices])
        self._slots.keep(torch.arange(len(output), device=output.device), count - 1)
        return torch.cat(guesses, 1)

    def forced_logits(self, tokens: Tensor) -> Tensor:
        """[rows, n] -> [rows, n + 1, draft vocabulary]: those of a chain whose guesses were `tokens`."""
        outputs, feature = [self._outputs[:, -1:]], self._features[:, -1:]
        for token in tokens.split(1, 1):
            output, feature = self._feed(token, feature)
            outputs.append(output)
        return self._draft.lm_head(torch.cat(outputs, 1))

    def _feed(self, tokens: Tensor, features: Tensor, added: Tensor | None = None) -> tuple[Tensor, Tensor]:
        width = tokens.shape[1]
        positions, real = self._slots.extend(width if added is None else added, width)
        slots = torch.arange(real.shape[1], device=real.device)
        # Padding sees itself, since a row with nothing to see would be NaN.
        visible = (real[:, None] & (slots < slots[-width:, None])) | (slots == slots[-width:, None])
        if window := self._draft.spec.window:
            visible &= slots > slots[-width:, None] - window
        embedded = F.embedding(tokens, self._embedding).to(self._dtype)
        return self._draft(embedded, features, positions, visible, self._slots.cache)
