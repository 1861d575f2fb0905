"""EAGLE-3's decoding with a KV cache, one token a pass, as the engines run it. Tests hold replay against it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from megatron_ext.target.decoding.padded import KVCache


class Eagle3Decoder:
    """Decodes a batch of sequences that end at the same slot. Slot t holds the feature of token t, and token t + 1."""

    def __init__(self, draft, embedding, rows):
        self._draft, self._embedding, self._dtype = draft, draft.served_embedding(embedding), draft.fc.weight.dtype
        self._slots = KVCache(rows, embedding.device)

    def read(self, tokens, aux_hidden_states, added=None):
        """Adds the target's states, [rows, new, ...], and the token after each. A row's last `added` are real."""
        features = self._draft.fc(self._draft.fc_inputs(aux_hidden_states.to(self._dtype)))
        self._outputs, self._features = self._feed(tokens, features, added)

    def keep(self, rows: Tensor, dropped: Tensor) -> None:
        """Keeps only `rows`, each without the last `dropped` tokens of the latest `read`."""
        self._slots.keep(rows, dropped)
        newest = rows[:, None], -1 - dropped[:, None]
        self._outputs, self._features = self._outputs[newest], self._features[newest]

    def guess(self, count: int) -> Tensor:
        """Returns [rows, count] target ids, after a `keep`. It leaves the cache as it was."""
        output, feature = self._outputs, self._features
        guesses: list[Tensor] = []
        for _ in range(count):
            if guesses:
                output, feature = self._feed(guesses[-1], feature)
            guesses.append(self._draft.vocabulary[self._draft.lm_head(output).max(-1).indices])
        self._slots.keep(torch.arange(len(output), device=output.device), count - 1)
        return torch.cat(guesses, 1)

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
