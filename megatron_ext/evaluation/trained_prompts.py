"""The prompts that a draft was trained on, as hashes, so that evaluation can leave them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from megatron_ext.data.corpus.shares import ALONE, Ranks
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.features.checked import load_checked, save_checked
from megatron_ext.files import require_version
from megatron_ext.training.checkpoint import Checkpoint

FORMAT_VERSION = 1
_KEY = "trained_prompts"
_SHORTEST_OPENING = 64
"""Plain texts that share fewer tokens than this at their start may well be different texts."""


@dataclass(frozen=True)
class TrainedPrompts:
    """A hash of the tokens before each answer, at every turn of every conversation."""

    hashes: np.ndarray
    """Sorted 64-bit integers."""
    chat_digest: str
    """A digest of the chat format that gave the tokens. It is empty if some of the training data isn't known."""

    @classmethod
    def unknown(cls) -> Self:
        return cls(np.zeros(0, np.int64), "")

    @classmethod
    def of(cls, corpus: Corpus, chat_digest: str, ranks: Ranks = ALONE) -> Self:
        mine = [np.zeros(0, np.int64), *(_of_rows(*block) for block in corpus.keyed_blocks(corpus.share(ranks)))]
        return cls(np.unique(np.concatenate(ranks.gather(np.concatenate(mine)))), chat_digest)

    def __or__(self, other: "TrainedPrompts") -> "TrainedPrompts":
        chat_digest = self.chat_digest if self.chat_digest == other.chat_digest else ""
        return TrainedPrompts(np.union1d(self.hashes, other.hashes), chat_digest)

    def __contains__(self, prompt: Sequence[int]) -> bool:
        """Returns True if the prompt with this `key` was trained on.

        Its last token may have been tokenised differently in training, where the answer followed it.
        """
        prefixes = _mixed(np.array(prompt), np.arange(len(prompt))).cumsum().view(np.int64)
        lengths = [len(prompt), max(len(prompt) - 1, 1), *_openings(len(prompt))[-1:]]
        sought = prefixes[np.array(lengths) - 1]
        return bool((self.hashes.searchsorted(sought, "right") > self.hashes.searchsorted(sought)).any())

    def with_hashes_of(self, other: "TrainedPrompts") -> "TrainedPrompts":
        return TrainedPrompts(np.union1d(self.hashes, other.hashes), self.chat_digest)

    def for_checkpoint(self) -> dict[str, torch.Tensor]:
        return {_KEY: self._tensor()}

    @classmethod
    def in_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        """Returns the prompts that a checkpoint holds, or None for version 1, which has none."""
        return cls._from_tensor(checkpoint.read(_KEY), checkpoint.folder) if checkpoint.has(_KEY) else None

    def save(self, path: Path, draft_digest: str) -> None:
        save_checked(path, {draft_digest: self._tensor()})

    @classmethod
    def load(cls, path: Path, draft_digest: str) -> Self | None:
        """Returns the stored prompts, or None if the file is missing or belongs to another draft."""
        stored = load_checked(path) if path.exists() else {}
        return cls._from_tensor(stored[draft_digest], path) if draft_digest in stored else None

    def _tensor(self) -> torch.Tensor:
        """Packs the format's version, the chat format's digest, and then the hashes."""
        chat = np.frombuffer(bytes.fromhex(self.chat_digest or "00" * 8), np.int64)
        return torch.from_numpy(np.concatenate([[FORMAT_VERSION], chat, self.hashes]))

    @classmethod
    def _from_tensor(cls, tensor: torch.Tensor, source: Path) -> Self:
        version, chat, hashes = np.split(tensor.numpy(), [1, 2])
        require_version(int(version[0]), FORMAT_VERSION, source)
        return cls(hashes, chat.tobytes().hex() if chat[0] else "")


def _of_rows(starts: np.ndarray, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the hashes of these rows' prompts.

    A prefix's hash is the sum of its tokens' hashes, so one running sum serves all rows.
    """
    starts = starts - starts[0]
    lengths = np.diff(starts, append=len(tokens))
    row_start = np.repeat(starts, lengths)
    sums = np.concatenate([np.zeros(1, np.uint64), _mixed(tokens, np.arange(len(tokens)) - row_start).cumsum()])
    answers = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
    is_plain_text = answers == row_start[answers] + 1
    ends = answers[~is_plain_text].tolist()
    for start in row_start[answers[is_plain_text]]:  # Its prompt is its first half, and the row may have been cut.
        length = int(lengths[starts.searchsorted(start)])
        ends += [start + prefix for prefix in [(length + 1) // 2, *_openings(length)]]
    last = np.array(ends, np.int64) - 1
    return (sums[last + 1] - sums[row_start[last]]).view(np.int64)


def _openings(length: int) -> list[int]:
    return [1 << bits for bits in range(length.bit_length()) if 1 << bits >= _SHORTEST_OPENING]


def _mixed(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Hashes each token with its position, by SplitMix64's finaliser."""
    value = (positions.astype(np.uint64) + 1 << 32) + tokens.astype(np.uint64)
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9
    value = (value ^ value >> 27) * 0x94D049BB133111EB
    return value ^ value >> 31
